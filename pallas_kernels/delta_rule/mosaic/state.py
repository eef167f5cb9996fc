"""Keeps 64 value channels of a state in a CTA's registers.

They are transposed, so that a product with a key is a sum within each row of a warp, and so that
they are wgmma's M.
"""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import MATRIX, PER_ROW, WGMMA_ROWS, Ref, full
from dsa_jax.pallas_kernels.delta_rule.contract import FRESH

type State = Float[Array, "64 K"]


def load_state(entries: Ref, entry: Int[Array, ""], ops: Intrinsics) -> State:
    """One of these `[K, 64]` entries, or zeros if it is `FRESH`."""
    return lax.cond(
        entry == FRESH,
        lambda: full((WGMMA_ROWS, entries.shape[1]), 0, MATRIX),
        lambda: ops.load_transposed(entries.at[entry]),
    )


def store_state(entries: Ref, entry: Int[Array, ""], state: State, ops: Intrinsics) -> None:
    """Does nothing if the entry lies past the last."""

    @pl.when(entry < entries.shape[0])
    def _() -> None:
        ops.store_transposed(entries.at[entry], state)


def exp_for_each_channel(x: Float[Array, ""]) -> Float[Array, " 64"]:
    return jnp.exp(full(WGMMA_ROWS, 0, PER_ROW) + x)
