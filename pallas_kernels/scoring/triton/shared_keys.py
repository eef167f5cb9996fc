"""Index scores for many rows that read the same keys.

A program holds a *chunk* of keys, and streams a *pack* of rows past them one head at a time.
"mass" takes two launches: one for each head's softmax normalizer, and one for the sum.
"""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.triton import (
    MIN_LOGIT,
    MINUS_INF,
    MMA_ROWS,
    Grid,
    launch,
    lookup_slots,
    next_power_of_2,
    vector_pointers,
)
from dsa_jax.pallas_kernels.scoring.contract import SharedKeyArgs

_MAX_CHUNK_BYTES = 32 << 10


def shared_key_scores(args: SharedKeyArgs, card: Card) -> Float[Array, "R N"]:
    rows, heads, head_dim = args.q.shape
    pages, page_size, kv_heads, _ = args.key_pages.shape
    spans, table_width = (1, 1) if args.page_table is None else args.page_table.shape
    span_rows, width = rows // spans, table_width * page_size
    key_bytes = head_dim * args.q.dtype.itemsize
    chunk_keys = min(_MAX_CHUNK_BYTES // key_bytes, 128)
    pack_rows = next_power_of_2(span_rows, MMA_ROWS, 64 if key_bytes <= 256 else 32)
    packs, chunks = spans * cdiv(span_rows, pack_rows), cdiv(width, chunk_keys)

    def run(
        mode: str, out_shape: tuple[int, ...], lse: Float[Array, "H R"] | None = None
    ) -> Float[Array, "..."]:
        return launch(
            dsa_tile_scores,
            Grid(card, packs * chunks, stages=3),
            jax.ShapeDtypeStruct(out_shape, jnp.float32),
            q=args.q, keys=args.key_pages, scales=args.key_scales, weights=args.weights,
            table=args.page_table, starts=args.starts, ends=args.ends, normalisers=lse, rows=rows,
            span_rows=span_rows, packs=packs, pages=pages, N=width, H=heads, G=kv_heads,
            D=head_dim, PAGE=page_size, PACK=pack_rows, CHUNK=chunk_keys, MODE=mode,
        )  # fmt: skip

    if args.score == "relu":
        return run("relu", (rows, width))
    chunk_lse = run("normaliser", (chunks, heads, rows))
    return run("mass", (rows, width), jax.nn.logsumexp(chunk_lse, axis=0))


@triton.jit
def dsa_tile_scores(
    q: tl.tensor, keys: tl.tensor, scales: tl.tensor, weights: tl.tensor, table: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, normalisers: tl.tensor, rows: tl.tensor,
    span_rows: tl.tensor, packs: tl.tensor, pages: tl.tensor, out: tl.tensor,
    N: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    PACK: tl.constexpr, CHUNK: tl.constexpr, MODE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes a pack's scores for one chunk, or in mode "normaliser" each head's log-sum-exp."""
    # Packs vary fastest, so that a chunk of keys is read from memory once.
    chunk, pack = tl.program_id(0) // packs, tl.program_id(0) % packs
    packs_per_span = (span_rows + (PACK - 1)) // PACK
    span = pack // packs_per_span
    row_in_span = pack % packs_per_span * PACK + tl.arange(0, PACK)
    is_row = row_in_span < span_rows
    row = span * span_rows + tl.minimum(row_in_span, span_rows - 1)
    start, end = tl.load(starts + row), tl.load(ends + row)
    first = chunk * CHUNK
    column = first + tl.arange(0, CHUNK)
    visible = (column >= start[:, None]) & (column < end[:, None])
    slot = tl.minimum(column, N - 1)
    if table is not None:
        slot = lookup_slots(table + span.to(tl.int64) * (N // PAGE), slot, pages, PAGE)
    if MODE == "normaliser":
        out += chunk.to(tl.int64) * H * rows

    total = tl.zeros((PACK, CHUNK), tl.float32)
    any_visible = tl.max(((start < first + CHUNK) & (end > first)).to(tl.int32)) > 0
    if any_visible:
        for kv_head in range(G):
            key_index = slot * G + kv_head
            key_chunk = tl.trans(tl.load(vector_pointers(keys, key_index, D)))
            scale = 1.0 if scales is None else tl.load(scales + key_index)
            for member in range(H // G):
                head = kv_head * (H // G) + member
                qk = tl.dot(tl.load(vector_pointers(q, row * H + head, D)), key_chunk)
                weight = tl.load(weights + row * H + head)[:, None]
                if MODE == "relu" and G == 1:
                    total += tl.maximum(qk, 0.0) * weight
                elif MODE == "relu":
                    total += tl.maximum(qk, 0.0) * scale * weight
                elif MODE == "mass":
                    lse = tl.load(normalisers + head * rows + row)
                    total += tl.exp(qk * scale * weight - lse[:, None])
                else:
                    logits = tl.where(visible, qk * scale * weight, MINUS_INF)
                    row_max = tl.maximum(tl.max(logits, 1), MIN_LOGIT)
                    chunk_lse = row_max + tl.log(tl.sum(tl.exp(logits - row_max[:, None]), 1))
                    tl.store(out + head * rows + row, chunk_lse, is_row)
            if MODE == "relu" and G == 1:  # All heads share a key's scale.
                total *= scale
    elif MODE == "normaliser":
        for head in range(H):
            tl.store(out + head * rows + row, MINUS_INF, is_row)
    if MODE != "normaliser":
        pointers = out + row.to(tl.int64)[:, None] * N + column
        tl.store(pointers, tl.where(visible, total, MINUS_INF), is_row[:, None] & (column < N))
