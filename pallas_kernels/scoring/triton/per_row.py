"""Index scores for rows that each read their own keys: candidate blocks, and decoding.

A program scores a chunk of one row's columns, one KV head at a step. The keys are the matmul's M
dimension and that KV head's query heads its N, so a row's few heads waste little arithmetic.
"""

import jax
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.triton import (
    MINUS_INF,
    MMA_ROWS,
    Grid,
    clip,
    launch,
    lookup_slots,
    next_power_of_2,
    vector_pointers,
)
from dsa_jax.pallas_kernels.scoring.contract import PerRowArgs
from dsa_jax.pallas_kernels.scoring.planes import scores_from_planes

_MAX_CHUNK_BYTES = 16 << 10


def per_row_scores(args: PerRowArgs, card: Card) -> Float[Array, "R C"]:
    return scores_from_planes(_planes, args, card)


def _planes(
    args: PerRowArgs, spans: Int[Array, " R"] | None, card: Card
) -> Float[Array, "R planes C"]:
    rows, heads, head_dim = args.q.shape
    pages, page_size, kv_heads, _ = args.key_pages.shape
    table_rows, table_width = args.page_table.shape
    padded_group = next_power_of_2(heads // kv_heads, MMA_ROWS)
    # With several KV heads a program keeps several chunks in flight, so each is smaller.
    max_keys = 128 if kv_heads == 1 else 64
    chunk_keys = min(_MAX_CHUNK_BYTES // (head_dim * args.q.dtype.itemsize), max_keys)
    relu = args.score == "relu"
    return launch(
        dsa_row_scores,
        Grid(card, rows * cdiv(args.columns, chunk_keys), stages=3 if padded_group <= 32 else 1),
        jax.ShapeDtypeStruct((rows, 1 if relu else heads, args.columns), args.plane_dtype),
        q=args.q, keys=args.key_pages, scales=args.key_scales, weights=args.weights,
        table=args.page_table, blocks=args.blocks, lengths=args.lengths, spans=spans,
        span_rows=rows // table_rows, pages=pages, table_width=table_width, COLUMNS=args.columns,
        H=heads, G=kv_heads, D=head_dim, PAGE=page_size, BLOCK=BLOCK_SIZE,
        PADDED_GROUP=padded_group, CHUNK=chunk_keys, RELU=relu,
    )  # fmt: skip


@triton.jit
def dsa_row_scores(
    q: tl.tensor, keys: tl.tensor, scales: tl.tensor, weights: tl.tensor, table: tl.tensor,
    blocks: tl.tensor, lengths: tl.tensor, spans: tl.tensor, span_rows: tl.tensor,
    pages: tl.tensor, table_width: tl.tensor, out: tl.tensor,
    COLUMNS: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK: tl.constexpr, PADDED_GROUP: tl.constexpr, CHUNK: tl.constexpr, RELU: tl.constexpr,
) -> None:  # fmt: skip
    """Writes one chunk of a row's "relu" scores, or of each of its heads' logits."""
    chunks: tl.constexpr = (COLUMNS + CHUNK - 1) // CHUNK
    row = (tl.program_id(0) // chunks).to(tl.int64)
    column = tl.program_id(0) % chunks * CHUNK + tl.arange(0, CHUNK)
    span = tl.program_id(0) // chunks // span_rows if spans is None else tl.load(spans + row)
    capacity = table_width * PAGE
    in_range = column < COLUMNS
    position = column
    if blocks is not None:
        block = tl.load(blocks + row * (COLUMNS // BLOCK) + column // BLOCK, in_range, other=-1)
        position = clip(block, -1, capacity) * BLOCK + column % BLOCK
    visible = (position >= 0) & (position < tl.minimum(tl.load(lengths + row), capacity))
    table += span.to(tl.int64) * table_width
    slot = lookup_slots(table, tl.where(visible, position, 0), pages, PAGE)

    member = tl.arange(0, PADDED_GROUP)
    is_head = member < H // G
    total = tl.zeros((CHUNK,), tl.float32)
    for kv_head in range(G):
        q_index = row * H + kv_head * (H // G) + member
        key_index = slot * G + kv_head
        queries = tl.load(vector_pointers(q, q_index, D), is_head[:, None], other=0.0)
        key_chunk = tl.load(vector_pointers(keys, key_index, D), visible[:, None], other=0.0)
        weight = tl.load(weights + q_index, is_head, other=0.0)
        scale = 1.0 if scales is None else tl.load(scales + key_index)
        kq = tl.dot(key_chunk, tl.trans(queries))
        if RELU:
            total += tl.sum(tl.maximum(kq, 0.0) * weight[None, :], 1) * scale
        else:
            logits = tl.where(visible, tl.trans(kq) * weight[:, None] * scale, MINUS_INF)
            tl.store(out + q_index[:, None] * COLUMNS + column, logits, is_head[:, None] & in_range)
    if RELU:
        tl.store(out + row * COLUMNS + column, tl.where(visible, total, MINUS_INF), in_range)
