"""Which `cp` rank computes which rows of a step.

What is dealt is a *unit*: a row, or a span of rows that must stay together. Units are numbered
through the batch, one request after another. Ranks get the same number of them, give or take one.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

type Layout = Literal["interleave", "zigzag"]


class Deal(NamedTuple):
    """Where each unit goes. A rank keeps its units in their order."""

    rank: Int[np.ndarray, " units"]
    place: Int[np.ndarray, " units"]
    ranks: int

    @staticmethod
    def to(rank: Int[np.ndarray, " units"], ranks: int) -> "Deal":
        earlier = np.cumsum(rank[:, None] == np.arange(ranks), axis=0) - 1
        return Deal(rank, earlier[np.arange(len(rank)), rank], ranks)

    @property
    def most(self) -> int:
        """Units on the fullest rank."""
        return int(self.place.max(initial=-1)) + 1

    def indices(self, size: int) -> Int[np.ndarray, " units"]:
        """Each unit's index among all ranks' units, once every rank is padded to `size`."""
        assert self.most <= size
        return self.rank * size + self.place

    def spread(
        self, values: Shaped[np.ndarray, "units ..."], size: int, padding: int = 0
    ) -> Shaped[np.ndarray, "ranks*size ..."]:
        """Re-indexes anything that is kept for each unit: positions, lengths, page tables."""
        spread = np.full((self.ranks * size, *values.shape[1:]), padding, values.dtype)
        spread[self.indices(size)] = values
        return spread

    def tail(self, units: Int[np.ndarray, " chosen"]) -> "Deal":
        """Packs some units together, each on the rank that computed it. A rank may have none."""
        return Deal.to(self.rank[units], self.ranks)


def deal(counts: Sequence[int], ranks: int, layout: Layout) -> Deal:
    """Deals out requests with these numbers of new units.

    "interleave" gives unit i to rank `i % ranks`, across requests. "zigzag" cuts each request into
    `2 * ranks` runs, and gives rank c the c-th from the front and the c-th from the back. Both
    even out causal attention, whose later rows cost more.
    """
    rank = np.arange(sum(counts)) % ranks
    if layout == "zigzag":
        there_and_back = np.r_[0:ranks, ranks - 1 : -1 : -1]
        for request in np.split(rank, np.cumsum(counts)[:-1]):
            # With the interleaved shares, short requests do not all land on rank 0.
            shares = np.bincount(request, minlength=ranks)
            request[:] = there_and_back.repeat(np.r_[shares - shares // 2, shares[::-1] // 2])
    return Deal.to(rank, ranks)
