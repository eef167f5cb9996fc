"""Who holds which page, and the prefix cache that finds pages again by their tokens."""

import array
import collections
import hashlib
from collections.abc import Iterable, Sequence


def page_hash(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and by the hash of the page before it."""
    return hashlib.sha256(previous + array.array("i", tokens).tobytes()).digest()


class PagePool:
    """Pages with reference counts. A free page keeps its contents until it is the least recent."""

    def __init__(self, size: int) -> None:
        self._ref_counts = [0] * size
        self._free = collections.OrderedDict.fromkeys(range(size))  # The first is evicted first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest prefix that is cached."""
        pages = []
        for key in hashes:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def can_acquire(self, cached: Sequence[int], new: int) -> bool:
        return new + sum(page in self._free for page in cached) <= self.num_free

    def acquire(self, cached: Sequence[int], new: int) -> list[int] | None:
        """Holds the cached pages and `new` more. If too few are free, it returns None."""
        if not self.can_acquire(cached, new):
            return None
        for page in cached:
            self._free.pop(page, None)
        pages = [*cached, *(self._evict() for _ in range(new))]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def _evict(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._hash_of:
            del self._page_of[self._hash_of.pop(page)]
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Lets `find` return a full page."""
        if key not in self._page_of:
            self._page_of[key], self._hash_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        # Last pages first, since a prefix is of no use without its start.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of)
