"""Who holds which page, and which pages can be found again by their tokens."""

import array
import collections
import hashlib
from collections.abc import Iterable, Sequence


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all those before them."""
    return hashlib.sha256(previous + array.array("i", tokens).tobytes()).digest()


class PagePool:
    """A page that nobody holds keeps its contents, until it is the longest unused."""

    def __init__(self, size: int) -> None:
        self._holders = [0] * size
        self._free = collections.OrderedDict.fromkeys(range(size))
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        pages = []
        for key in keys:
            if key not in self._by_key:
                break
            pages.append(self._by_key[key])
        return pages

    def acquire(self, found: Sequence[int], fresh: int) -> list[int] | None:
        """The found pages and then fresh ones, or None if there are too few."""
        if fresh + sum(page in self._free for page in found) > self.free:
            return None
        for page in found:
            self._free.pop(page, None)
        pages = [*found, *(self._evict() for _ in range(fresh))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def _evict(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._keys:
            del self._by_key[self._keys.pop(page)]
        return page

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # Last pages first, since a prefix is of no use without its start.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)
