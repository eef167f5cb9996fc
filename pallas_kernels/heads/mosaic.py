"""QK-norm, RoPE, FP8 quantization and the cache write on Hopper, in one launch.

A CTA takes 64 consecutive head vectors, whether queries, keys or values. It holds them as two
matrices, their low and their high channels, since RoPE pairs channel i with i + D/2. So every array
is viewed as `[2 * vectors, D/2]`, with vector i in rows 2i and 2i + 1.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels.common.arrays import FP8, FP8_MAX, cdiv, fp8_scale
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    drop_none,
    iota,
    launch,
    per_row,
)
from dsa_jax.pallas_kernels.heads.cache import KVCache
from dsa_jax.pallas_kernels.heads.contract import HeadsArgs, Queries


def prepare_heads(args: HeadsArgs, card: Card) -> tuple[Queries, KVCache]:
    rows, dtype = len(args.slots), args.qkv.dtype
    _, all_heads, head_dim = args.qkv.shape
    pages, page_size, kv_heads, _ = args.cache.keys.shape
    heads, half, index_half = all_heads - 2 * kv_heads, head_dim // 2, args.index_dim // 2
    if 2 * pages * page_size * kv_heads >= 2**31:  # With heads of 64 bytes, that is 64 GiB of keys.
        raise RefusalError("cache has too many keys for 32-bit indices: lower num_pages")
    ops = Intrinsics(card.interpreted)
    # As refs, the pools are updated in place.
    pools = jax.tree.map(
        lambda x: jax.new_ref(x.reshape(-1, x.shape[3] // 2) if x.ndim == 4 else x.ravel()),
        args.cache,
    )

    def body(refs: dict[str, Ref], q_out: Ref, *fp8_outs: Ref) -> None:
        vector = lax.axis_index("work") * WGMMA_ROWS + iota(WGMMA_ROWS, PER_ROW)
        row, head = lax.div(vector, all_heads), lax.rem(vector, all_heads)
        is_query, is_value = head < heads, head >= heads + kv_heads
        slot = ops.gather(refs["slots"], row, PER_ROW)
        if "page_offset" in refs:
            slot = jnp.where(slot < 0, slot, slot + refs["page_offset"][0] * page_size)

        def load_halves(ref: Ref, index: Int[Array, " 64"]) -> list[Float[Array, "64 D/2"]]:
            return [ops.gather_rows(ref, 2 * index + i).astype(jnp.float32) for i in range(2)]

        def store_halves(
            ref: Ref, index: Int[Array, " 64"], halves: list[Shaped[Array, "64 D/2"]]
        ) -> None:
            for i, values in enumerate(halves):
                ops.scatter_rows(ref, 2 * index + i, values)

        inputs = load_halves(refs["qkv"], vector)
        low, high = inputs
        cos, sin = (ops.gather_rows(refs[name], row) for name in ("cos", "sin"))
        layer = refs["layer"][0] if "layer" in refs else 0
        if "gains" in refs:
            gains = load_halves(refs["gains"], 2 * layer + jnp.where(is_query, 0, 1))
            inv_rms = lax.rsqrt((low * low + high * high).sum(axis=1) * (1 / head_dim) + args.eps)
            low, high = (x * per_row(inv_rms, x) * g for x, g in zip(inputs, gains, strict=True))
        keep_input = per_row(head, low) >= heads + kv_heads  # Values get no norm and no RoPE.
        rotated = low * cos - high * sin, high * cos + low * sin
        halves = [jnp.where(keep_input, x, y) for x, y in zip(inputs, rotated, strict=True)]
        if "factors" in refs:
            part = jnp.where(is_query, 0, 1) + jnp.where(is_value, 1, 0)
            factor = ops.gather(refs["factors"], 3 * layer + part, PER_ROW)
            halves = [x * per_row(factor, x) for x in halves]
        halves = [x.astype(dtype) for x in halves]

        # Each vector has an index in at most one destination, and -1 in the others.
        q_index = jnp.where(is_query & (row < rows), row * heads + head, -1)
        cached = (row < rows) & (head >= heads) & (slot >= 0) & (slot < pages * page_size)
        is_key = cached & (head < heads + kv_heads)
        key_index = jnp.where(is_key, slot * kv_heads + head - heads, -1)
        value_index = jnp.where(cached & is_value, (slot - 1) * kv_heads + head - heads, -1)
        store_halves(q_out, q_index, halves)
        stored = halves
        if args.cache.is_fp8:
            stored = [
                _fp8_bytes(jnp.clip(x.astype(jnp.float32), -FP8_MAX, FP8_MAX)) for x in halves
            ]
        store_halves(pools.keys, key_index, stored)
        store_halves(pools.values, value_index, stored)
        if not args.quantize:
            return

        q_fp8_out, weights_out = fp8_outs
        low, high = (x.astype(jnp.float32) for x in halves)
        scale = fp8_scale(jnp.maximum(jnp.abs(low), jnp.abs(high)).max(axis=1))
        # The scale is a power of two, so negating its exponent gives its exact inverse.
        inverse_bits = 0x7F000000 - lax.bitcast_convert_type(scale, jnp.int32)
        inverse = lax.bitcast_convert_type(inverse_bits, jnp.float32)
        scored = (x[:, half - index_half :] for x in (low, high))
        fp8_halves = [_fp8_bytes(x * per_row(inverse, x)) for x in scored]
        store_halves(q_fp8_out, q_index, fp8_halves)
        ops.scatter(weights_out, q_index, scale * head_dim**-0.5)
        if pools.index_keys is not None:
            store_halves(pools.index_keys, key_index, fp8_halves)
            ops.scatter(pools.index_scales, key_index, scale)

    q_vectors = max(rows * heads, 1)  # An output cannot be empty.
    out_type = [jax.ShapeDtypeStruct((2 * q_vectors, half), dtype)]
    if args.quantize:
        out_type.append(jax.ShapeDtypeStruct((2 * q_vectors, index_half), jnp.uint8))
        out_type.append(jax.ShapeDtypeStruct((q_vectors,), jnp.float32))
    grid = {"work": cdiv(rows * all_heads, WGMMA_ROWS)}
    kernel = launch(body, "dsa_prepare_heads", card, grid, out_type=out_type)
    cos, sin = args.angles
    operands = drop_none({"qkv": args.qkv, "gains": args.gains, "cos": cos, "sin": sin})
    operands = {name: x.reshape(-1, half) for name, x in operands.items()}
    flat = drop_none({x: getattr(args, x) for x in ("slots", "layer", "factors", "page_offset")})
    q, *fp8_outs = kernel(operands | {name: x.ravel() for name, x in flat.items()})

    def as_heads(x: Shaped[Array, "2*vectors D/2"]) -> Shaped[Array, "R H D"]:
        return x[: 2 * rows * heads].reshape(rows, heads, 2 * x.shape[1])

    cache = jax.tree.map(lambda ref, x: jax.freeze(ref).reshape(x.shape), pools, args.cache)
    if not args.quantize:
        return Queries.unquantized(as_heads(q)), cache
    q_fp8, weights = fp8_outs
    weights = weights[: rows * heads].reshape(rows, heads)
    return Queries(as_heads(q), as_heads(q_fp8).view(FP8), weights), cache


def _fp8_bytes(x: Float[Array, "64 D/2"]) -> Shaped[Array, "64 D/2"]:
    return lax.bitcast_convert_type(x.astype(FP8), jnp.uint8)
