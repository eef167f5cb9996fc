"""Flash attention over pages of any size, down to single selected keys.

A program takes (row, head) pairs that share a KV head. With few of those, the keys are split too.
"""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.triton.launch import (
    FLOOR,
    LOG2_E,
    MINUS_INF,
    MMA_ROWS,
    Grid,
    addresses,
    clip,
    find_slots,
    launch,
    power_of_two,
)

_MOST_SPLITS = 64
_STAGES = 5  # Triton shares them between the page ids and the keys that those lead to.


def _plan(pairs: int, head_dim: int, card: Card) -> tuple[int, int, int]:
    """A program's pairs, a step's keys, and the warps."""
    tile = power_of_two(pairs, MMA_ROWS, 128 if head_dim <= 128 else 64)
    step, warps = (32, 2) if tile == MMA_ROWS else (64, 8 if tile * head_dim >= 128 * 128 else 4)
    # Beside the queries, shared memory holds up to three steps' keys and values.
    while 2 * head_dim * (tile + 6 * step) > card.shared_memory and step > 16:
        step //= 2
    return tile, step, warps


@functools.partial(jax.jit, static_argnames="card")
def paged_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    starts: Int[Array, " R"] | None,
    lengths: Int[Array, " R"],
    card: Card,
) -> Float[Array, "R H D"]:
    (rows, heads, head_dim), (spans, table_width) = q.shape, page_table.shape
    pages, page_size, kv_heads, _ = key_pages.shape
    pairs, vectors = rows // spans * heads // kv_heads, rows * heads
    tile, step, warps = _plan(pairs, head_dim, card)
    programs = spans * cdiv(pairs, tile) * kv_heads
    most_splits = min(cdiv(table_width * page_size, 2 * step), _MOST_SPLITS)
    splits = max(1, min(8 // warps * card.sm_count // programs, most_splits))
    means, logs = launch(
        dsa_paged_attention,
        Grid(card, splits * programs, warps, _STAGES),
        [
            jax.ShapeDtypeStruct((splits, *q.shape), jnp.float32 if splits > 1 else q.dtype),
            jax.ShapeDtypeStruct((splits, vectors), jnp.float32),
        ],
        q=q, keys=key_pages, values=value_pages, table=page_table, starts=starts, lengths=lengths,
        spans=spans, splits=splits, pages=pages, table_width=table_width, SPAN_ROWS=rows // spans,
        H=heads, G=kv_heads, D=head_dim, PAGE=page_size, TILE=tile, STEP=step,
    )  # fmt: skip
    if splits == 1:
        return means[0]
    return launch(
        dsa_merge_splits, Grid(card, vectors), jax.ShapeDtypeStruct(q.shape, q.dtype),
        means=means, logs=logs, splits=splits, D=head_dim, MOST=_MOST_SPLITS,
    )  # fmt: skip


@triton.jit
def dsa_paged_attention(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, starts: tl.tensor,
    lengths: tl.tensor, spans: tl.tensor, splits: tl.tensor, pages: tl.tensor,
    table_width: tl.tensor, means: tl.tensor, logs: tl.tensor,
    SPAN_ROWS: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    pairs: tl.constexpr = SPAN_ROWS * H // G
    tiles: tl.constexpr = (pairs + TILE - 1) // TILE
    work, split = tl.program_id(0) % (spans * tiles * G), tl.program_id(0) // (spans * tiles * G)
    if SPAN_ROWS > 1:  # A prompt's spans read the same keys, and one KV head's fit in L2.
        kv_head, work = work // (spans * tiles), work % (spans * tiles)
    else:
        kv_head, work = work % G, work // G
    span = spans - 1 - work // tiles  # The longest first, to end evenly.
    pair = work % tiles * TILE + tl.arange(0, TILE)
    real, pair = pair < pairs, tl.minimum(pair, pairs - 1)
    row = span * SPAN_ROWS + pair // (H // G)
    vector = row * H + kv_head * (H // G) + pair % (H // G)

    end = clip(tl.load(lengths + row), 0, table_width * PAGE)
    start = tl.zeros_like(end) if starts is None else clip(tl.load(starts + row), 0, end)
    origin, longest = 0 if starts is None else tl.min(start), tl.max(end)
    share = (longest - origin + (splits * STEP - 1)) // (splits * STEP) * STEP
    first = origin + split * share
    last = tl.minimum(first + share, longest)
    whole = first  # Up to here, every row sees every key.
    if starts is None and TILE >= 64:
        whole = tl.maximum(tl.minimum(tl.min(end), last) // STEP * STEP, first)

    queries = tl.load(addresses(q, vector, D))
    table += span.to(tl.int64) * table_width
    scale: tl.constexpr = LOG2_E * D**-0.5
    peak, total = tl.full((TILE,), FLOOR, tl.float32), tl.zeros((TILE,), tl.float32)
    weighted = tl.zeros((TILE, D), tl.float32)
    for masked in tl.static_range(0 if starts is None and TILE >= 64 else 1, 2):
        for offset in range(whole if masked else first, last if masked else whole, STEP):
            position = tl.multiple_of(offset, STEP if starts is None else 1) + tl.arange(0, STEP)
            held = tl.minimum(position, last - 1) if masked else position
            source = find_slots(table, held, pages, PAGE) * G + kv_head
            dots = tl.dot(queries, tl.trans(tl.load(addresses(keys, source, D))))
            if masked:
                seen = position < end[:, None]
                if starts is not None:
                    seen &= position >= start[:, None]
                dots = tl.where(seen, dots, MINUS_INF)
            new_peak = tl.maximum(peak, tl.max(dots, 1) * scale)
            decay, weights = tl.exp2(peak - new_peak), tl.exp2(dots * scale - new_peak[:, None])
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            weighted = tl.dot(
                weights.to(tl.bfloat16),
                tl.load(addresses(values, source, D)),
                weighted * decay[:, None],
            )

    total, vector = tl.maximum(total, 1e-30), split * (spans * SPAN_ROWS * H) + vector
    mean = (weighted * (1 / total)[:, None]).to(means.dtype.element_ty)
    tl.store(addresses(means, vector, D), mean, real[:, None])
    tl.store(logs + vector, peak + tl.log2(total), real)


@triton.jit
def dsa_merge_splits(
    means: tl.tensor, logs: tl.tensor, splits: tl.tensor, out: tl.tensor,
    D: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    """Attention over all keys, from that over each split and its log2 normaliser."""
    real = tl.arange(0, MOST) < splits
    vector = tl.arange(0, MOST) * tl.num_programs(0) + tl.program_id(0)
    parts = tl.load(addresses(means, vector, D), real[:, None], other=0.0)
    sizes = tl.load(logs + vector, real, other=MINUS_INF)
    shares = tl.exp2(sizes - tl.max(sizes))
    mean = tl.sum(parts * shares[:, None], 0) / tl.sum(shares)
    tl.store(out + tl.program_id(0) * D + tl.arange(0, D), mean.to(out.dtype.element_ty))
