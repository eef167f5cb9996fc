"""Attention over a paged cache: to a row's first keys, or to selected slots."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import (
    PRECISION,
    Axes,
    cdiv,
    check_intervals,
    map_chunks,
    pad_axis,
)
from dsa_jax.pallas_kernels.common.dispatch import Implementation, choose_backend, head_obstacle

_REFERENCE_KEYS = 128  # That the reference holds scores for at a time.


def _check_heads(q: Array, key_pages: Array, value_pages: Array) -> Axes:
    axes = Axes()
    axes.check("q", q, "rows heads head_dim", jnp.bfloat16, jnp.float32)
    axes.check("key_pages", key_pages, "pages page_size kv_heads head_dim", q.dtype)
    axes.check("value_pages", value_pages, "pages page_size kv_heads head_dim", q.dtype)
    axes.check_multiple("key_pages", "heads", "kv_heads")
    return axes


def paged_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    *,
    starts: Int[Array, " R"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "R H D"]:
    """Each row's attention to positions from `start` (or 0) to `length`, or zeros if it has none.

    Each span of R / S neighbouring rows shares a row of `page_table`. Values must be finite in
    all pages, since a masked one may still be multiplied by zero.
    """
    axes = _check_heads(q, key_pages, value_pages)
    axes.check("page_table", page_table, "spans max_pages", jnp.int32)
    axes.check("lengths", lengths, "rows", jnp.int32)
    axes.check_multiple("page_table", "rows", "spans")
    check_intervals(axes, starts, None)
    operands = q, key_pages, value_pages, page_table, starts, lengths
    if backend := choose_backend(implementation, head_obstacle(q.dtype, axes["head_dim"])):
        return backend.kernels.paged_attention(*operands, backend.card)
    return _reference(*operands)


def selected_attention(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    slots: Int[Array, "R K"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "R H D"]:
    """Each row's attention to its own slots (`page * P + offset`), up to its first -1."""
    axes = _check_heads(q, key_pages, value_pages)
    axes.check("slots", slots, "rows selected", jnp.int32)
    width = axes["selected"]
    lengths = jnp.where(slots < 0, jnp.arange(width, dtype=jnp.int32), width).min(1)
    # A list of slots is a page table whose pages hold one key.
    keys, values = (x.reshape(-1, 1, *x.shape[2:]) for x in (key_pages, value_pages))
    return paged_attention(q, keys, values, slots, lengths, implementation=implementation)


@jax.jit
def _reference(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P G D"],
    value_pages: Float[Array, "pages P G D"],
    page_table: Int[Array, "S W"],
    starts: Int[Array, " R"] | None,
    lengths: Int[Array, " R"],
) -> Float[Array, "R H D"]:
    _, page_size, kv_heads, head_dim = key_pages.shape
    spans, table_width = page_table.shape
    step_pages = cdiv(_REFERENCE_KEYS, page_size)
    step_keys = step_pages * page_size

    def attend(
        q: Float[Array, "S T G J D"],
        table: Int[Array, "S W"],
        starts: Int[Array, "S T"] | None,
        lengths: Int[Array, "S T"],
    ) -> Float[Array, "S T G J D"]:
        def step(i: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            peak, total, weighted = state
            pages = lax.dynamic_slice_in_dim(table, i * step_pages, step_pages, axis=1)
            keys, values = (
                jnp.take(x, pages, axis=0, mode="clip")
                .reshape(len(q), step_keys, kv_heads, head_dim)
                .astype(jnp.float32)
                for x in (key_pages, value_pages)
            )
            logits = jnp.einsum("stgjd,sngd->stgjn", q, keys, precision=PRECISION)
            positions = i * step_keys + jnp.arange(step_keys)
            visible = positions < lengths[..., None, None, None]
            if starts is not None:
                visible &= positions >= starts[..., None, None, None]
            logits = jnp.where(visible, logits, -jnp.inf)
            new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
            decay, weights = jnp.exp(peak - new_peak), jnp.exp(logits - new_peak)
            more = jnp.einsum("stgjn,sngd->stgjd", weights, values, precision=PRECISION)
            return new_peak, total * decay + weights.sum(-1, keepdims=True), weighted * decay + more

        zeros = jnp.zeros((*q.shape[:-1], 1), jnp.float32)
        start = zeros - 1e30, zeros, jnp.zeros_like(q)
        _, total, weighted = lax.fori_loop(0, cdiv(lengths.max(), step_keys), step, start)
        return weighted / jnp.maximum(total, 1e-30)

    scaled = q.astype(jnp.float32) * head_dim**-0.5
    by_span = (
        scaled.reshape(spans, len(q) // spans, kv_heads, -1, head_dim),
        pad_axis(page_table, 1, cdiv(table_width, step_pages) * step_pages),
        None if starts is None else starts.reshape(spans, -1),
        jnp.clip(lengths, 0, table_width * page_size).reshape(spans, -1),
    )
    return map_chunks(attend, by_span, 64).reshape(q.shape).astype(q.dtype)
