"""Index scores in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, PRECISION, map_chunks
from dsa_jax.pallas_kernels.common.softmax import softmax_mass
from dsa_jax.pallas_kernels.scoring.contract import PerRowArgs, SharedKeyArgs

_CHUNK_ELEMENTS = 1 << 25  # The most logits, or elements of gathered keys, at a time.


def shared_key_scores(args: SharedKeyArgs) -> Float[Array, "R W*P"]:
    rows, heads, _ = args.q.shape
    table = jnp.zeros((1, 1), jnp.int32) if args.page_table is None else args.page_table
    spans, width = len(table), table.shape[1] * args.key_pages.shape[1]
    columns = jnp.arange(width)

    def score_span(
        q: Float[Array, "1 T H D"],
        weights: Float[Array, "1 T H"],
        starts: Int[Array, "1 T"],
        ends: Int[Array, "1 T"],
        pages: Int[Array, "1 W"],
    ) -> Float[Array, "1 T W*P"]:
        keys, scales = jax.tree.map(
            lambda x: jnp.take(x, pages, axis=0, mode="clip").reshape(1, width, *x.shape[2:]),
            (args.key_pages, args.key_scales),
        )

        def score_rows(
            q: Float[Array, "T H D"],
            weights: Float[Array, "T H"],
            starts: Int[Array, " T"],
            ends: Int[Array, " T"],
        ) -> Float[Array, "T W*P"]:
            visible = (columns >= starts[:, None]) & (columns < ends[:, None])
            return _scores(q[None], keys, scales, weights[None], visible[None], args.score)[0]

        per_row = q[0], weights[0], starts[0], ends[0]
        return map_chunks(score_rows, per_row, _CHUNK_ELEMENTS // (heads * width))[None]

    per_row = args.q, args.weights, args.starts, args.ends
    by_span = [x.reshape(spans, -1, *x.shape[1:]) for x in per_row]
    return map_chunks(score_span, [*by_span, table], 1).reshape(rows, width)


def per_row_scores(args: PerRowArgs) -> Float[Array, "R B*8"]:
    pages, page_size, kv_heads, head_dim = args.key_pages.shape
    blocks_per_page = page_size // BLOCK_SIZE
    capacity = args.page_table.shape[1] * page_size

    def score_rows(
        q: Float[Array, "R H D"],
        weights: Float[Array, "R H"],
        blocks: Int[Array, "R B"],
        lengths: Int[Array, " R"],
        spans: Int[Array, " R"],
    ) -> Float[Array, "R B*8"]:
        positions = block_positions(blocks)
        visible = (positions >= 0) & (positions < jnp.minimum(lengths, capacity)[:, None])
        page = args.page_table.at[spans[:, None], blocks // blocks_per_page].get(mode="clip")
        physical = jnp.clip(page, 0, pages - 1) * blocks_per_page + blocks % blocks_per_page

        def gather(pool: Float[Array, "pages P ..."]) -> Float[Array, "R B*8 ..."]:
            by_block = pool.reshape(-1, BLOCK_SIZE, *pool.shape[2:])
            return by_block[physical].reshape(*positions.shape, *pool.shape[2:])

        keys, scales = jax.tree.map(gather, (args.key_pages, args.key_scales))
        # Each row is a span of its own.
        scores = _scores(q[:, None], keys, scales, weights[:, None], visible[:, None], args.score)
        return scores[:, 0].astype(args.dtype)

    rows = len(args.q)
    spans = jnp.arange(rows) // (rows // len(args.page_table))
    max_rows = _CHUNK_ELEMENTS // (args.columns * kv_heads * head_dim)
    per_row = args.q, args.weights, args.blocks, args.lengths, spans
    return map_chunks(score_rows, per_row, max_rows)


def block_positions(blocks: Int[Array, "R B"]) -> Int[Array, "R B*8"]:
    """The position of each candidate column, which is negative for padding."""
    # Without the clip, a huge block id could overflow and wrap back into range.
    firsts = jnp.clip(blocks, -1, 1 << 27) * BLOCK_SIZE
    return (firsts[..., None] + jnp.arange(BLOCK_SIZE, dtype=jnp.int32)).reshape(len(blocks), -1)


def _scores(
    q: Float[Array, "S T H D"],
    keys: Float[Array, "S N G D"],
    key_scales: Float[Array, "S N G"] | None,
    weights: Float[Array, "S T H"],
    visible: Bool[Array, "S T N"],
    score: str,
) -> Float[Array, "S T N"]:
    """The scores of S spans of T rows, each span over its own N keys."""
    spans, span_rows, heads, head_dim = q.shape
    grouped = q.reshape(spans, span_rows, keys.shape[2], -1, head_dim).astype(jnp.float32)
    # TF32, the default, holds bf16 and FP8 exactly.
    precision = PRECISION if q.dtype == jnp.float32 else None
    qk = jnp.einsum("stgjd,sngd->stgjn", grouped, keys.astype(jnp.float32), precision=precision)
    if score == "relu":
        qk = jnp.maximum(qk, 0)
    if key_scales is not None:
        qk *= key_scales.transpose(0, 2, 1)[:, None, :, None]
    terms = qk.reshape(spans, span_rows, heads, -1) * weights[..., None]
    if score == "relu":
        return jnp.where(visible, terms.sum(2), -jnp.inf)
    logits = jnp.where(visible[:, :, None], terms, -jnp.inf)
    return softmax_mass(logits.reshape(spans * span_rows, heads, -1)).reshape(visible.shape)
