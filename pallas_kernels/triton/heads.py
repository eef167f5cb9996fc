"""Norms, RoPE, FP8 and the cache write in one launch.

A program takes heads of any kind, as two matrices: their low and their high channels.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.triton.launch import Grid, addresses, launch

_TILE = 16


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
    heads, targets = all_heads - 2 * kv_heads, [jax.new_ref(x) for x in pools]
    shape = rows, max(heads, 1), head_dim
    results = [(shape, joined.dtype), *[(shape, FP8), (shape[:2], jnp.float32)] * quantize]
    unused = {} if quantize else {"narrow_q": None, "weights": None}
    names = "keys", "values", "index_keys", "index_scales"
    queries = launch(
        dsa_prepare_heads,
        Grid(card, cdiv(rows * all_heads, _TILE)),
        [jax.ShapeDtypeStruct(*result) for result in results],
        joined=joined, gains=gains, cosines=angles[0], sines=angles[1], slots=slots,
        **dict(zip(names, [*targets, None, None], strict=False)), **unused, rows=rows,
        capacity=pages * page_size, H=heads, G=kv_heads, D=head_dim, EPS=eps, TILE=_TILE,
    )  # fmt: skip
    return [x[:, :heads] for x in queries], [jax.freeze(x) for x in targets]


@triton.jit
def _load_halves(
    base: tl.tensor, vector: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    where = addresses(base, 2 * vector, D // 2)
    return tl.load(where).to(tl.float32), tl.load(where + D // 2).to(tl.float32)


@triton.jit
def _store_halves(
    base: tl.tensor, vector: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor
) -> None:
    where = addresses(base, 2 * vector, low.shape[1])
    tl.store(where, low.to(base.dtype.element_ty, bitcast=True), mask[:, None])
    tl.store(where + low.shape[1], high.to(base.dtype.element_ty, bitcast=True), mask[:, None])


@triton.jit
def dsa_prepare_heads(
    joined: tl.tensor, gains: tl.tensor, cosines: tl.tensor, sines: tl.tensor, slots: tl.tensor,
    keys: tl.tensor, values: tl.tensor, index_keys: tl.tensor, index_scales: tl.tensor,
    rows: tl.tensor, capacity: tl.tensor, q: tl.tensor, narrow_q: tl.tensor, weights: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, EPS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    vector = tl.program_id(0) * TILE + tl.arange(0, TILE)
    real, head = vector < rows * (H + 2 * G), vector % (H + 2 * G)
    row = tl.minimum(vector // (H + 2 * G), rows - 1)
    raw_low, raw_high = _load_halves(joined, row * (H + 2 * G) + head, D)
    low, high = raw_low, raw_high
    if gains is not None:
        low_gain, high_gain = _load_halves(gains, (head >= H).to(tl.int32), D)
        norm = tl.rsqrt(tl.sum(low * low + high * high, 1) * (1 / D) + EPS)[:, None]
        low, high = low * norm * low_gain, high * norm * high_gain
    cos, sin = tl.load(addresses(cosines, row, D // 2)), tl.load(addresses(sines, row, D // 2))
    low, high = low * cos - high * sin, high * cos + low * sin
    low = tl.where((head >= H + G)[:, None], raw_low, low).to(tl.bfloat16)
    high = tl.where((head >= H + G)[:, None], raw_high, high).to(tl.bfloat16)

    slot = tl.load(slots + row)
    cached = real & (head >= H) & (slot >= 0) & (slot < capacity)
    query, is_query = row * H + head, real & (head < H)
    key, is_key = slot * G + head - H, cached & (head < H + G)
    _store_halves(q, query, low, high, is_query)
    _store_halves(keys, key, low, high, is_key)
    _store_halves(values, key - G, low, high, cached & (head >= H + G))
    if narrow_q is not None:
        low, high = low.to(tl.float32), high.to(tl.float32)
        largest = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 1), 1e-4)
        # The bits of `arrays.fp8_scale`. It is a power of two, so its inverse is exact.
        bits = (((largest.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8) << 23
        scale = bits.to(tl.float32, bitcast=True)
        inverse = (0x7F000000 - bits).to(tl.float32, bitcast=True)[:, None]
        low, high = (low * inverse).to(tl.float8e4nv), (high * inverse).to(tl.float8e4nv)
        _store_halves(narrow_q, query, low, high, is_query)
        tl.store(weights + query, scale * D**-0.5, is_query)
        if index_keys is not None:
            _store_halves(index_keys, key, low, high, is_key)
            tl.store(index_scales + key, scale, is_key)
