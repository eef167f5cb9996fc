"""Index scores: of packed keys, of pages, and of candidate blocks.

With `x = q[row, head] . key[column, kv_head]` and that key's scale `s`, a column scores

    "relu":  the sum over heads of  weight * s * max(x, 0)
    "mass":  the sum over heads of  softmax(weight * s * x), over the columns that the row sees

and -inf where the row does not see it. Keys without a KV-head axis are shared by all heads.
"""

from typing import get_args

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.errors import RefusalError
from dsa_jax.pallas_kernels import scoring_reference as reference
from dsa_jax.pallas_kernels.common.arrays import (
    BLOCK_SIZE,
    FP8,
    Axes,
    check_intervals,
    clip_intervals,
)
from dsa_jax.pallas_kernels.common.dispatch import (
    Backend,
    Implementation,
    choose_backend,
    head_obstacle,
)
from dsa_jax.pallas_kernels.row_scores import row_scores
from dsa_jax.pallas_kernels.scoring_reference import Score

_SHARING_ROWS = 4  # From this many rows a span, one read of the keys beats a read for each.


def _check_operands(
    q: Array,
    keys: Array,
    key_scales: Array | None,
    weights: Array,
    score: Score,
    name: str,
    key_axes: str,
) -> tuple[Axes, Array, Array | None]:
    """Checks what all scoring takes, and gives keys and scales a KV-head axis."""
    if score not in get_args(Score.__value__):
        raise RefusalError(f"score must be 'relu' or 'mass', not {score!r}")
    axes = Axes()
    axes.check("q", q, "rows heads head_dim", FP8, jnp.bfloat16, jnp.float32)
    axes.check("weights", weights, "rows heads", jnp.float32)
    grouped = getattr(keys, "ndim", 0) > len(key_axes.split()) + 1
    key_axes += " kv_heads" * grouped
    axes.check(name, keys, f"{key_axes} head_dim", q.dtype)
    if key_scales is not None:
        axes.check("key_scales", key_scales, key_axes, jnp.float32)
    if grouped:
        axes.check_multiple(name, "heads", "kv_heads")
        return axes, keys, key_scales
    axes["kv_heads"] = 1
    return axes, keys[..., None, :], None if key_scales is None else key_scales[..., None]


def check_paged(
    q: Array,
    key_pages: Array,
    key_scales: Array | None,
    weights: Array,
    page_table: Array,
    lengths: Array,
    score: Score,
) -> tuple[Axes, Array, Array | None]:
    axes, key_pages, key_scales = _check_operands(
        q, key_pages, key_scales, weights, score, "key_pages", "pages page_size"
    )
    axes.check("page_table", page_table, "spans max_pages", jnp.int32)
    axes.check("lengths", lengths, "rows", jnp.int32)
    axes.check_multiple("page_table", "rows", "spans")
    if axes["page_size"] % BLOCK_SIZE:
        raise RefusalError(
            f"key_pages must hold a multiple of 8 keys each, not {axes['page_size']}"
        )
    return axes, key_pages, key_scales


def scoring_obstacle(dtype: DTypeLike, heads: int, head_dim: int) -> str | None:
    too_many = f"it takes at most 128 heads, not {heads}" if heads > 128 else None
    return head_obstacle(dtype, head_dim) or too_many


def _backend(q: Float[Array, "R H D"], implementation: Implementation | None) -> Backend | None:
    return choose_backend(implementation, scoring_obstacle(q.dtype, *q.shape[1:]))


def index_scores(
    q: Float[Array, "R H D"],
    keys: Float[Array, "N *G D"],
    weights: Float[Array, "R H"],
    *,
    key_scales: Float[Array, "N *G"] | None = None,
    starts: Int[Array, " R"] | None = None,
    ends: Int[Array, " R"] | None = None,
    score: Score = "relu",
    implementation: Implementation | None = None,
) -> Float[Array, "R N"]:
    """Scores of packed keys. Row i sees columns `[starts[i], ends[i])`."""
    axes, keys, key_scales = _check_operands(q, keys, key_scales, weights, score, "keys", "columns")
    check_intervals(axes, starts, ends)
    starts, ends = clip_intervals(starts, ends, axes["rows"], axes["columns"])
    page, scales = keys[None], None if key_scales is None else key_scales[None]
    if backend := _backend(q, implementation):
        operands = q, page, scales, weights, None, starts, ends
        return backend.kernels.tile_scores(*operands, score, backend.card)
    table = jnp.zeros((1, 1), jnp.int32)
    return reference.interval_scores(q, page, scales, weights, table, starts, ends, score)


def paged_scores(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    lengths: Int[Array, " R"],
    *,
    key_scales: Float[Array, "pages P *G"] | None = None,
    score: Score = "relu",
    implementation: Implementation | None = None,
) -> Float[Array, "R W*P"]:
    """Scores of each row's first `length` positions. R / S neighbouring rows share a table row."""
    axes, keys, scales = check_paged(q, key_pages, key_scales, weights, page_table, lengths, score)
    backend = _backend(q, implementation)
    if backend and axes["rows"] < _SHARING_ROWS * axes["spans"]:
        return row_scores(q, keys, scales, weights, page_table, None, lengths, score, backend)
    starts, ends = clip_intervals(None, lengths, len(q), axes["max_pages"] * axes["page_size"])
    operands = q, keys, scales, weights, page_table, starts, ends
    if backend:
        return backend.kernels.tile_scores(*operands, score, backend.card)
    return reference.interval_scores(*operands, score)


def candidate_scores(
    q: Float[Array, "R H D"],
    key_pages: Float[Array, "pages P *G D"],
    weights: Float[Array, "R H"],
    page_table: Int[Array, "S W"],
    blocks: Int[Array, "R B"],
    lengths: Int[Array, " R"],
    *,
    key_scales: Float[Array, "pages P *G"] | None = None,
    score: Score = "relu",
    implementation: Implementation | None = None,
) -> Float[Array, "R B*8"]:
    """Scores of each row's blocks: column c is position `8 * blocks[c // 8] + c % 8`.

    A row sees a column unless its block is negative or its position is at or past `length`.
    """
    axes, keys, scales = check_paged(q, key_pages, key_scales, weights, page_table, lengths, score)
    axes.check("blocks", blocks, "rows num_blocks", jnp.int32)
    if backend := _backend(q, implementation):
        return row_scores(q, keys, scales, weights, page_table, blocks, lengths, score, backend)
    return reference.block_scores(q, keys, scales, weights, page_table, blocks, lengths, score)
