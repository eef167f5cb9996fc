"""Keeps 64 value channels of a state in a CTA's registers.

They are transposed, so that a product with a key is a sum within each row of a warp, and so that
they are wgmma's M.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import MATRIX, PER_ROW, WGMMA_ROWS, Ref, full
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.delta_rule.contract import FRESH

type State = Float[Array, "64 K"]


class Share(NamedTuple):
    """A CTA's 64 value channels of each entry."""

    head: Int[Array, ""]
    part: Int[Array, ""]

    @staticmethod
    def from_grid() -> "Share":
        return Share(lax.axis_index("head"), lax.axis_index("part"))

    @property
    def channels(self) -> pl.Slice:
        return pl.Slice(self.part * WGMMA_ROWS, WGMMA_ROWS)


class Stored:
    """All the states, as refs that a kernel updates in place. `operands` must be among its own."""

    def __init__(self, states: Pooled, ops: Intrinsics) -> None:
        self._states, self._ops = states, ops
        self._banks = [jax.new_ref(rows) for rows in states.rows]
        self.operands = {} if states.places is None else {"places": states.places.ravel()}

    def load(self, refs: dict[str, Ref], entry: Int[Array, ""], share: Share) -> State:
        """A share of an entry, or zeros if it is `FRESH`."""
        return lax.cond(
            entry == FRESH,
            lambda: full((WGMMA_ROWS, self._states.matrix[0]), 0, MATRIX),
            lambda: self._ops.load_transposed(*self._find(refs, entry, share)),
        )

    def store(
        self, refs: dict[str, Ref], entry: Int[Array, ""], share: Share, state: State
    ) -> None:
        """Does nothing if the entry is `FRESH`, or lies past the last."""

        @pl.when((entry != FRESH) & (entry < len(self._states)))
        def _() -> None:
            self._ops.store_transposed_among(*self._find(refs, entry, share), state)

    def matrix(
        self, refs: dict[str, Ref], entry: Int[Array, ""], head: Int[Array, ""]
    ) -> tuple[list[Ref], Array]:
        """Where a head's matrix would be in each bank, and which bank has it."""
        heads, key_dim, _ = self._states.shape[-3:]
        head += entry * heads
        bank, row = jnp.int32(0), head * key_dim
        if "places" in refs:
            bank, row = refs["places"][2 * head], refs["places"][2 * head + 1]
        return [rows.at[pl.ds(row, key_dim)] for rows in self._banks], bank

    def _find(
        self, refs: dict[str, Ref], entry: Int[Array, ""], share: Share
    ) -> tuple[list[Ref], Array]:
        """The same for a share."""

        def part_of(rows: Ref) -> Ref:
            width = WGMMA_ROWS * 4 // rows.dtype.itemsize
            return rows.at[:, pl.ds(share.part * width, width)]

        matrices, bank = self.matrix(refs, entry, share.head)
        return list(map(part_of, matrices)), bank

    def updated(self) -> Pooled:
        return self._states.with_rows([jax.freeze(bank) for bank in self._banks])


def exp_for_each_channel(x: Float[Array, ""]) -> Float[Array, " 64"]:
    return jnp.exp(full(WGMMA_ROWS, 0, PER_ROW) + x)
