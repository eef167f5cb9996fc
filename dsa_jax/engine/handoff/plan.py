"""Which slots hold a request's state on each side. A plan that exists has been checked."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError
from dsa_jax.runtime.limits import Limits


def token_slots(pages: Sequence[int], page_size: int) -> Int[np.ndarray, " N"]:
    """A request's map from positions to slots."""
    return (np.array(pages, np.int32)[:, None] * page_size + np.arange(page_size)).ravel()


def state_pages(slots: Int[np.ndarray, " N"], length: int, page_size: int) -> tuple[int, ...]:
    """The pages of a request's state, from its whole input length and the device's page size.

    Both sides call this. What the last chunk computed, and what was allocated, play no part.
    """
    checks.integer("the page size", page_size)
    checks.integer("the input length", length, 1, len(slots))
    return tuple((slots[:length:page_size] // page_size).tolist())


@dataclasses.dataclass(frozen=True)
class Side:
    limits: Limits  # The page size, the pool and the mesh.
    replica: int
    pages: tuple[int, ...]

    @staticmethod
    def holding(limits: Limits, replica: int, held: Sequence[int], length: int) -> "Side":
        size = limits.page_size
        return Side(limits, replica, state_pages(token_slots(held, size), length, size))

    def slots(self, length: int) -> Int[np.ndarray, " length"]:
        return token_slots(self.pages, self.limits.page_size)[:length]


@dataclasses.dataclass(frozen=True)
class Plan:
    """Position t moves from `source.slots(length)[t]` to `target.slots(length)[t]`."""

    length: int
    source: Side
    target: Side

    def __post_init__(self) -> None:
        for name, side in (("source", self.source), ("target", self.target)):
            limits, pages = side.limits, side.pages
            checks.integer(f"the {name}'s replica", side.replica, 0, limits.mesh.dp - 1)
            if len(pages) != limits.pages_for(self.length):
                raise RefusalError(
                    f"the {name} has {len(pages)} pages of {limits.page_size} "
                    f"for {self.length} tokens"
                )
            if len(set(pages)) < len(pages) or min(pages) < 0 or max(pages) >= limits.num_pages:
                raise RefusalError(f"the {name}'s pages repeat, or lie outside its pool")
        if self.source.limits.sparse != self.target.limits.sparse:
            raise RefusalError("the two sides have different sparse plans")
