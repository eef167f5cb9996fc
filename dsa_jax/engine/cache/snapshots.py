"""The part of the prefix cache that keeps recurrent states.

A state cannot be rebuilt from pages. So a model with one can skip a prefix only if a copy of its
state, a snapshot, was kept where that prefix ends.
"""

import collections
import math
from collections.abc import Sequence

from dsa_jax.runtime.limits import SPAN_ROWS, Limits

# A chat's prompt ends in a few tokens that open the reply, and the next turn may lack them.
_REPLY_OPENING = 16


def snapshot_positions(limits: Limits, prompt_len: int, shared_len: int) -> list[int]:
    """Where a prompt's state is worth keeping: where it parts from another, and near its end.

    `shared_len` is how far the pages of earlier prompts match it.
    """
    end = prompt_len - _REPLY_OPENING
    if limits.sparse:  # A longer prompt computes this one's tail in another way.
        end = min(end, limits.sparse.tail_start(prompt_len))
    multiple = math.lcm(limits.page_size, SPAN_ROWS)
    return sorted({position // multiple * multiple for position in (shared_len, end)})


class SnapshotPool:
    """Entries of the state arrays, found by the hash of the page that ends at their position.

    Attributes:
        pending: The entries that the step being scheduled writes. It must not read them too.
    """

    def __init__(self, entries: range) -> None:
        self.pending: set[int] = set()
        self._unused = list(entries)
        self._entry_of = collections.OrderedDict[bytes, int]()  # The first is evicted first.

    def count_pages(self, hashes: Sequence[bytes]) -> int:
        """How many of these pages lie before the last snapshot among them."""
        return next((n for n in range(len(hashes), 0, -1) if hashes[n - 1] in self._entry_of), 0)

    def use(self, key: bytes) -> int:
        """The entry of a snapshot, which becomes the last to be evicted."""
        self._entry_of.move_to_end(key)
        return self._entry_of[key]

    def add(self, key: bytes) -> int | None:
        """An entry for the step to write, or None if the snapshot exists or there is no room."""
        if key in self._entry_of:
            self._entry_of.move_to_end(key)
            return None
        if not self._unused:
            oldest = next(iter(self._entry_of))
            if self._entry_of[oldest] in self.pending:
                return None
            self._unused.append(self._entry_of.pop(oldest))
        entry = self._entry_of[key] = self._unused.pop()
        self.pending.add(entry)
        return entry
