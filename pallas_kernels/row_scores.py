"""Scores of rows that each read their own keys, from the planes that a kernel leaves."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, map_chunks
from dsa_jax.pallas_kernels.common.dispatch import Backend
from dsa_jax.pallas_kernels.scoring_reference import Score

_FLOOR = -1e30  # A finite first maximum, so that nothing to sum gives no NaN.
_LOGIT_BYTES = 256 << 20  # Mass keeps each head's logits, which is cheaper than a second read.


@functools.partial(jax.jit, static_argnames=("score", "backend"))
def row_scores(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R B"] | None,
    lengths: Int[Array, " R"],
    score: Score,
    backend: Backend,
) -> Float[Array, "R C"]:
    """Scores the columns of `blocks`, or every position if it is None."""
    rows, heads, _ = q.shape
    capacity = page_table.shape[1] * key_pages.shape[1]
    columns = capacity if blocks is None else blocks.shape[1] * BLOCK_SIZE

    def some_rows(
        q: Array, weights: Array, blocks: Array | None, lengths: Array, spans: Array | None
    ) -> Float[Array, "rows C"]:
        found = backend.kernels.row_planes(
            q, key_pages, key_scales, weights, page_table, blocks, lengths, spans, columns, score,
            backend.card,
        )  # fmt: skip
        return found[:, 0, :columns] if score == "relu" else softmax_mass(found[..., :columns])

    most = _LOGIT_BYTES // (4 * heads * columns)
    if score == "relu" or rows <= most:
        return some_rows(q, weights, blocks, lengths, None)
    spans = jnp.arange(rows, dtype=jnp.int32) // (rows // len(page_table))
    return map_chunks(some_rows, (q, weights, blocks, lengths, spans), most)


def softmax_mass(
    logits: Float[Array, "R H ... N"], heads: tuple[int, ...] = (1,)
) -> Float[Array, "R ... N"]:
    """As the reference's, but each normaliser takes one pass."""

    def combine(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        decay = jnp.exp(-jnp.abs(a[0] - b[0]))
        total = jnp.where(a[0] > b[0], a[1] + b[1] * decay, b[1] + a[1] * decay)
        return jnp.maximum(a[0], b[0]), total

    terms = jnp.maximum(logits, _FLOOR), jnp.ones_like(logits)
    peak, total = lax.reduce(
        terms, (jnp.float32(_FLOOR), jnp.float32(0)), combine, (logits.ndim - 1,)
    )
    odds = jnp.exp(logits - peak[..., None]) / total[..., None]
    return jnp.where(logits == -jnp.inf, -jnp.inf, odds).sum(heads)
