"""Finds the decoding sequences that start with the same pages, so that those are read only once."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dsa_jax.engine.scheduler import Work
from dsa_jax.pallas_kernels.attention.shared_prefix import (
    CHUNK_ROWS,
    MAX_CHUNKS_PER_ROW,
    SharedPrefixes,
)
from dsa_jax.pallas_kernels.common.arrays import cdiv

# Sharing takes a second attention kernel and a merge. They cost about as much as reading this many
# keys for each chunk that the program has room for.
KEYS_PER_CHUNK_TO_PAY = 1024


class Group(NamedTuple):
    """Sequences whose first `length` positions lie in the same pages."""

    members: list[int]  # Indices into the step's decoding work.
    length: int

    @property
    def keys_saved(self) -> int:
        return (len(self.members) - cdiv(len(self.members), CHUNK_ROWS)) * self.length


def chunk_capacity(spans: int) -> int:
    """The chunks in a program that decodes this many sequences. 32 of them fill a GPU."""
    return max(spans // 4, 32)


def find_groups(work: Sequence[Work], page_size: int) -> list[Group]:
    """The groups that save the most, with no sequence in two. Empty if sharing would not pay."""
    firsts = {(piece.sequence.replica, piece.sequence.pages[0]) for piece in work}
    if len(firsts) == len(work):
        return []
    # A path leads from the root of the prefix tree: the replica, and then the full pages.
    paths = [[x.sequence.replica, *x.sequence.pages[: x.start // page_size]] for x in work]
    order = sorted(range(len(work)), key=paths.__getitem__)
    common = [_common_length(paths[i], paths[j]) for i, j in itertools.pairwise(order)]

    # Each subtree is a run of `order`. Runs are joined from the longest common prefix on, and a
    # joined run either becomes one group, or keeps the groups of its two parts.
    last_of, first_of = list(range(len(work))), list(range(len(work)))
    best: list[list[Group]] = [[] for _ in work]  # By the run's first index.
    saved = [0] * len(work)
    for gap in sorted(range(len(common)), key=common.__getitem__, reverse=True):
        first, last = first_of[gap], last_of[gap + 1]
        last_of[first], first_of[last] = last, first
        whole = Group(order[first : last + 1], (common[gap] - 1) * page_size)
        best[first] += best[gap + 1]
        saved[first] += saved[gap + 1]
        if whole.keys_saved > saved[first]:
            best[first], saved[first] = [whole], whole.keys_saved
    return best[0] if saved[0] >= KEYS_PER_CHUNK_TO_PAY * chunk_capacity(len(work)) else []


def _common_length(a: list[int], b: list[int]) -> int:
    """A binary search, since slices compare much faster than a loop over pages runs."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low


def lay_out(groups: list[Group], span_of: Int[np.ndarray, " work"], spans: int) -> SharedPrefixes:
    """One rank's chunks, in NumPy arrays. `span_of` is -1 for the work of other ranks.

    If there is room, each prefix is cut into several chunks, which the GPU reads in parallel. If
    there is too little, the sequences that would save the least do not share.
    """
    capacity, teams = chunk_capacity(spans), []
    for members, length in groups:
        own = [span for span in span_of[members].tolist() if span >= 0]
        teams += [Group(list(x), length) for x in itertools.batched(own, CHUNK_ROWS) if len(x) > 1]
    teams = sorted(teams, key=lambda team: -team.keys_saved)[:capacity]
    pieces = min(capacity // max(len(teams), 1), MAX_CHUNKS_PER_ROW)

    rows = np.zeros((capacity, CHUNK_ROWS), np.int32)
    starts, ends = np.zeros((2, capacity), np.int32)
    places = np.full((spans, MAX_CHUNKS_PER_ROW), -1, np.int32)
    own_starts = np.zeros(spans, np.int32)
    for i, (members, length) in enumerate(teams):
        chunks, cuts = i * pieces + np.arange(pieces), length * np.arange(pieces + 1) // pieces
        rows[chunks, : len(members)] = members
        starts[chunks], ends[chunks] = cuts[:-1], cuts[1:]
        places[members, :pieces] = chunks * CHUNK_ROWS + np.arange(len(members))[:, None]
        own_starts[members] = length
    return SharedPrefixes._make([rows, starts, ends, places, own_starts])
