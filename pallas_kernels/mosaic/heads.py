"""Norms, RoPE, FP8 and the cache write in one launch, where XLA needs up to a dozen.

A thread block takes 64 heads of any kind, as two matrices: their low and their high channels.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv, fp8_scale
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.mosaic.launch import ROWS, WGMMA_ROWS, Ref, down, iota, launch


@functools.partial(jax.jit, static_argnames=("eps", "quantize", "card"))
def prepare_heads(
    joined: Float[Array, "R H+2*G D"],
    gains: Float[Array, " 2*D"] | None,
    angles: tuple[Float[Array, "R 1 D/2"], Float[Array, "R 1 D/2"]],
    pools: list[Shaped[Array, "pages P G ..."]],
    slots: Int[Array, " R"],
    eps: float,
    quantize: bool,
    card: Card,
) -> tuple[list[Array], list[Array]]:
    """The queries (with `quantize`, also in FP8 with their weights), and the written pools.

    `pools` are keys and values, and then perhaps FP8 index keys and their scales.
    """
    rows, (_, all_heads, head_dim) = len(slots), joined.shape
    pages, page_size, kv_heads, _ = pools[0].shape
    heads, half, ops = all_heads - 2 * kv_heads, head_dim // 2, Intrinsics(card.interpreted)
    targets = [jax.new_ref(x.reshape(-1, half) if x.ndim == 4 else x.ravel()) for x in pools]

    def body(refs: dict[str, Ref], *outputs: Ref) -> None:
        vector = lax.axis_index("work") * WGMMA_ROWS + iota(WGMMA_ROWS, ROWS)
        row, head = lax.div(vector, all_heads), lax.rem(vector, all_heads)
        is_query, is_value = head < heads, head >= heads + kv_heads
        slot = ops.take(refs["slots"], row, ROWS)

        def halves(name: str, index: Int[Array, " 64"]) -> list[Float[Array, "64 D/2"]]:
            return [ops.take_rows(refs[name], 2 * index + i).astype(jnp.float32) for i in range(2)]

        def store(ref: Ref, index: Int[Array, " 64"], parts: list[Array]) -> None:
            for i, part in enumerate(parts):
                ops.put_rows(ref, 2 * index + i, part)

        raw = low, high = halves("joined", vector)
        cos, sin = (ops.take_rows(refs[name], row) for name in ("cos", "sin"))
        if gains is not None:
            own = halves("gains", jnp.where(is_query, 0, 1))
            scale = lax.rsqrt((low * low + high * high).sum(axis=1) * (1 / head_dim) + eps)
            low, high = (x * down(scale, x) * gain for x, gain in zip(raw, own, strict=True))
        unchanged = down(head, low) >= heads + kv_heads
        parts = [
            jnp.where(unchanged, x, turned).astype(joined.dtype)
            for x, turned in zip(raw, (low * cos - high * sin, high * cos + low * sin), strict=True)
        ]

        query = jnp.where(is_query & (row < rows), row * heads + head, -1)
        cached = (row < rows) & (head >= heads) & (slot >= 0) & (slot < pages * page_size)
        key = jnp.where(cached & (head < heads + kv_heads), slot * kv_heads + head - heads, -1)
        value = jnp.where(cached & is_value, (slot - 1) * kv_heads + head - heads, -1)
        for ref, index in ((outputs[0], query), (targets[0], key), (targets[1], value)):
            store(ref, index, parts)
        if quantize:
            low, high = (x.astype(jnp.float32) for x in parts)
            scale = fp8_scale(jnp.maximum(jnp.abs(low), jnp.abs(high)).max(axis=1))
            # The scale is a power of two, so this is its exact inverse.
            inverse = lax.bitcast_convert_type(
                0x7F000000 - lax.bitcast_convert_type(scale, jnp.int32), jnp.float32
            )
            narrow = ((x * down(inverse, x)).astype(FP8) for x in (low, high))
            parts = [lax.bitcast_convert_type(x, jnp.uint8) for x in narrow]
            store(outputs[1], query, parts)
            ops.put(outputs[2], query, scale * head_dim**-0.5)
            if len(targets) > 2:
                store(targets[2], key, parts)
                ops.put(targets[3], key, scale)

    vectors = max(rows * heads, 1)
    shapes: list[tuple] = [((2 * vectors, half), joined.dtype)]
    shapes += [((2 * vectors, half), jnp.uint8), ((vectors,), jnp.float32)] * quantize
    refs = {"joined": joined, "gains": gains, "cos": angles[0], "sin": angles[1]}
    refs = {name: x.reshape(-1, half) for name, x in refs.items() if x is not None}
    found = launch(
        body,
        "dsa_prepare_heads",
        card,
        {"work": cdiv(rows * all_heads, WGMMA_ROWS)},
        out_type=[jax.ShapeDtypeStruct(*shape) for shape in shapes],
    )(refs | {"slots": slots})
    queries = [x[: 2 * rows * heads].reshape(rows, heads, head_dim) for x in found[:2]]
    if quantize:
        queries = [queries[0], queries[1].view(FP8), found[2][: rows * heads].reshape(rows, heads)]
    return queries, [jax.freeze(x).reshape(p.shape) for x, p in zip(targets, pools, strict=True)]
