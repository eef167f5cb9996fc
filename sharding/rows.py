"""Which `cp` rank computes which rows of a step.

What is assigned is a *unit*: a row, or a span of rows that must stay together. Units are numbered
through the batch, one request after another. Ranks get the same number of them, give or take one.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

type Layout = Literal["interleave", "zigzag"]


class Assignment(NamedTuple):
    """Each unit's rank, and its index among that rank's units, which keep their order."""

    rank: Int[np.ndarray, " units"]
    local_index: Int[np.ndarray, " units"]
    ranks: int

    @staticmethod
    def of(rank: Int[np.ndarray, " units"], ranks: int) -> "Assignment":
        earlier = np.cumsum(rank[:, None] == np.arange(ranks), axis=0) - 1
        return Assignment(rank, earlier[np.arange(len(rank)), rank], ranks)

    @property
    def max_per_rank(self) -> int:
        return int(self.local_index.max(initial=-1)) + 1

    def indices(self, size: int) -> Int[np.ndarray, " units"]:
        """Each unit's index among all ranks' units, once every rank is padded to `size`."""
        assert self.max_per_rank <= size
        return self.rank * size + self.local_index

    def scatter(
        self, values: Shaped[np.ndarray, "units ..."], size: int, padding: int = 0
    ) -> Shaped[np.ndarray, "ranks*size ..."]:
        """Orders one value for each unit by rank, and pads every rank to `size`."""
        scattered = np.full((self.ranks * size, *values.shape[1:]), padding, values.dtype)
        scattered[self.indices(size)] = values
        return scattered

    def subset(self, units: Int[np.ndarray, " chosen"]) -> "Assignment":
        """The assignment of only these units, each still on its rank. A rank may have none."""
        return Assignment.of(self.rank[units], self.ranks)


def assign(counts: Sequence[int], ranks: int, layout: Layout) -> Assignment:
    """Assigns a rank to every unit of a batch. `counts` has the number of units in each request.

    "interleave" gives unit i to rank `i % ranks`, across requests. "zigzag" cuts each request into
    `2 * ranks` runs, and gives rank c the c-th from the front and the c-th from the back. Both
    even out causal attention, whose later rows cost more.
    """
    rank = np.arange(sum(counts)) % ranks
    if layout == "zigzag":
        there_and_back = np.concatenate([np.arange(ranks), np.arange(ranks)[::-1]])
        for request in np.split(rank, np.cumsum(counts)[:-1]):
            # Each rank keeps as many units as interleaving gave it. Otherwise short requests
            # would all land on rank 0.
            shares = np.bincount(request, minlength=ranks)
            run_lengths = np.concatenate([shares - shares // 2, shares[::-1] // 2])
            request[:] = there_and_back.repeat(run_lengths)
    return Assignment.of(rank, ranks)
