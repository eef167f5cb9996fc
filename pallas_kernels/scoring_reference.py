"""Index scores in plain `jax.numpy`."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, PRECISION, map_chunks

type Score = Literal["relu", "mass"]

_CHUNK_ELEMENTS = 1 << 25  # Of logits or gathered keys, at a time.


def softmax_mass(
    logits: Float[Array, "R H ... N"], heads: tuple[int, ...] = (1,)
) -> Float[Array, "R ... N"]:
    """The softmaxes, summed over the axes `heads`. A column that is -inf for all stays so."""
    peak = jnp.maximum(logits.max(-1, keepdims=True), -1e30)
    normaliser = peak + jnp.log(jnp.exp(logits - peak).sum(-1, keepdims=True))
    one_head = logits[tuple(0 if axis in heads else slice(None) for axis in range(logits.ndim))]
    return jnp.where(one_head == -jnp.inf, -jnp.inf, jnp.exp(logits - normaliser).sum(heads))


def block_positions(blocks: Int[Array, "R B"]) -> Int[Array, "R B*8"]:
    """The position of each candidate column, which is negative for padding."""
    # The clip keeps a wild id from wrapping round into range.
    firsts = jnp.clip(blocks, -1, 1 << 27) * BLOCK_SIZE
    return (firsts[..., None] + jnp.arange(BLOCK_SIZE, dtype=jnp.int32)).reshape(len(blocks), -1)


def _scores(
    q: Float[Array, "S T H D"],
    keys: Float[Array, "S N G D"],
    key_scales: Float[Array, "S N G"] | None,
    weights: Float[Array, "S T H"],
    visible: Bool[Array, "S T N"],
    score: Score,
) -> Float[Array, "S T N"]:
    spans, span_rows, heads, head_dim = q.shape
    grouped = q.reshape(spans, span_rows, keys.shape[2], -1, head_dim).astype(jnp.float32)
    # TF32 holds bf16 and FP8 exactly.
    precision = PRECISION if q.dtype == jnp.float32 else None
    dots = jnp.einsum("stgjd,sngd->stgjn", grouped, keys.astype(jnp.float32), precision=precision)
    if score == "relu":
        dots = jnp.maximum(dots, 0)
    if key_scales is not None:
        dots *= key_scales.transpose(0, 2, 1)[:, None, :, None]
    terms = dots.reshape(spans, span_rows, heads, -1) * weights[..., None]
    if score == "relu":
        return jnp.where(visible, terms.sum(2), -jnp.inf)
    logits = jnp.where(visible[:, :, None], terms, -jnp.inf)
    return softmax_mass(logits.reshape(spans * span_rows, heads, -1)).reshape(visible.shape)


@functools.partial(jax.jit, static_argnames="score")
def interval_scores(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    starts: Int[Array, " R"],
    ends: Int[Array, " R"],
    score: Score,
) -> Float[Array, "R W*P"]:
    spans, width = len(page_table), page_table.shape[1] * key_pages.shape[1]
    columns = jnp.arange(width)

    def one_span(q: Array, weights: Array, starts: Array, ends: Array, pages: Array) -> Array:
        keys, scales = jax.tree.map(
            lambda x: jnp.take(x, pages, axis=0, mode="clip").reshape(1, width, *x.shape[2:]),
            (key_pages, key_scales),
        )

        def some_rows(q: Array, weights: Array, starts: Array, ends: Array) -> Array:
            visible = (columns >= starts[:, None]) & (columns < ends[:, None])
            return _scores(q[None], keys, scales, weights[None], visible[None], score)[0]

        per_row = q[0], weights[0], starts[0], ends[0]
        return map_chunks(some_rows, per_row, _CHUNK_ELEMENTS // (q.shape[2] * width))[None]

    by_span = [x.reshape(spans, -1, *x.shape[1:]) for x in (q, weights, starts, ends)]
    return map_chunks(one_span, [*by_span, page_table], 1).reshape(len(q), width)


@functools.partial(jax.jit, static_argnames="score")
def block_scores(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R B"],
    lengths: Int[Array, " R"],
    score: Score,
) -> Float[Array, "R B*8"]:
    _, page_size, kv_heads, head_dim = key_pages.shape
    per_page, capacity = page_size // BLOCK_SIZE, page_table.shape[1] * page_size

    def some_rows(q: Array, weights: Array, blocks: Array, lengths: Array, spans: Array) -> Array:
        positions = block_positions(blocks)
        visible = (positions >= 0) & (positions < jnp.minimum(lengths, capacity)[:, None])
        pages = page_table.at[spans[:, None], blocks // per_page].get(mode="clip")
        physical = jnp.clip(pages, 0, len(key_pages) - 1) * per_page + blocks % per_page
        keys, scales = jax.tree.map(
            lambda x: x.reshape(-1, BLOCK_SIZE, *x.shape[2:])[physical].reshape(
                *positions.shape, *x.shape[2:]
            ),
            (key_pages, key_scales),
        )
        return _scores(q[:, None], keys, scales, weights[:, None], visible[:, None], score)[:, 0]

    spans = jnp.arange(len(q)) // (len(q) // len(page_table))
    most = _CHUNK_ELEMENTS // (blocks.shape[1] * BLOCK_SIZE * kv_heads * head_dim)
    return map_chunks(some_rows, (q, weights, blocks, lengths, spans), most)
