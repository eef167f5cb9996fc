"""Finishes the softmaxes that kernels leave in parts, in as few launches and reads as possible."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.arrays import cdiv
from dsa_jax.pallas_kernels.dispatch import Card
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


def softmax_mass(
    logits: Float[Array, "R H ... N"], heads: tuple[int, ...] = (1,)
) -> Float[Array, "R ... N"]:
    """As the reference's, but each normaliser takes one pass."""

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        decay = jnp.exp(-jnp.abs(a[0] - b[0]))
        total = jnp.where(a[0] > b[0], a[1] + b[1] * decay, b[1] + a[1] * decay)
        return jnp.maximum(a[0], b[0]), total

    terms = jnp.maximum(logits, FLOOR), jnp.ones_like(logits)
    peak, total = lax.reduce(
        terms, (jnp.float32(FLOOR), jnp.float32(0)), combine, (logits.ndim - 1,)
    )
    odds = jnp.exp(logits - peak[..., None]) / total[..., None]
    return jnp.where(logits == -jnp.inf, -jnp.inf, odds).sum(heads)
