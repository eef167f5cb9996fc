"""Finishes the softmax of attention whose keys were split over thread blocks."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.mosaic.launch import Ref, iota, launch

FLOOR = -1e30  # A finite first maximum, so that nothing to sum gives zeros and not NaN.


def merge_splits(
    means: Float[Array, "splits N D"], logs: Float[Array, "splits N"], dtype: DTypeLike, card: Card
) -> Float[Array, "N D"]:
    """Attention over all keys, from that over each split and its log2 normaliser."""
    (splits, vectors, head_dim), ops = means.shape, Intrinsics(card.interpreted)
    flat, blocks = plgpu.Layout.WG_STRIDED((128,), vec_size=1), cdiv(vectors * head_dim, 128)

    def body(means: Ref, logs: Ref, out: Ref) -> None:
        first = lax.axis_index("work") * 128
        element = first + iota(128, flat)
        vector = lax.div(element, head_dim)
        # Unrolled, so that all loads are in flight at once.
        parts = [ops.take(means, element + i * vectors * head_dim, flat) for i in range(splits)]
        sizes = [ops.take(logs, vector + i * vectors, flat) for i in range(splits)]
        peak = functools.reduce(jnp.maximum, sizes)
        shares = [jnp.exp2(size - peak) for size in sizes]
        weighted = functools.reduce(jnp.add, map(jnp.multiply, shares, parts))
        out[pl.ds(first, 128)] = (weighted / functools.reduce(jnp.add, shares)).astype(dtype)

    out_type = jax.ShapeDtypeStruct((blocks * 128,), dtype)
    merged = launch(body, "dsa_merge_splits", card, {"work": blocks}, out_type=out_type)(
        means.ravel(), logs.ravel()
    )
    return merged[: vectors * head_dim].reshape(vectors, head_dim)
