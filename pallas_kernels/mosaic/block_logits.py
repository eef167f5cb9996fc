"""Each block's largest logit, for the few rows that judge a tile.

A step multiplies the i-th key of 64 blocks by all of a KV head's queries, so a block's maximum is
taken over 8 steps, within a thread. KV heads go one after another, so that one's keys stay in L2.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import BLOCK_SIZE, cdiv, pad_axis, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.intrinsics import Intrinsics, paired_rows
from dsa_jax.pallas_kernels.mosaic.launch import (
    COLUMNS,
    MATRIX,
    ROWS,
    WGMMA_ROWS,
    Ref,
    across,
    dot_rows,
    down,
    iota,
    launch,
    operand_buffer,
)

_LARGEST = 60000.0  # Within float16.


@functools.partial(jax.jit, static_argnames="card")
def block_logits(
    q: Float[Array, "S G N D"],
    key_pages: Float[Array, "pages P G D"],
    key_scales: Float[Array, "pages P G"] | None,
    weights: Float[Array, "S G N"],
    blocks: Int[Array, "S B"],
    card: Card,
) -> Float[Array, "S G N B"]:
    """`blocks` are physical, and -1 only at a row's end. The results there are arbitrary.

    They are float16, since moving them is much of the cost. Weights must be positive.
    """
    spans, kv_heads, queries, head_dim = q.shape
    width, last_block = (
        round_up(queries, 8),
        key_pages.size // (BLOCK_SIZE * kv_heads * head_dim) - 1,
    )
    part_blocks = WGMMA_ROWS * min(4, cdiv(blocks.shape[1], WGMMA_ROWS))
    parts = cdiv(blocks.shape[1], part_blocks)
    stages = 4  # It must divide a block, so that stages are known when the loop is unrolled.
    ops = Intrinsics(card.interpreted)

    def body(refs: dict[str, Ref], out: Ref, q_buffer: Ref, key_buffer: Ref, q_ready: Ref) -> None:
        kv_head, work = lax.axis_index("kv_head"), lax.axis_index("work")
        span, first = lax.rem(work, spans), lax.div(work, spans) * part_blocks
        count = jnp.clip(refs["counts"][span] - first, 0, part_blocks)
        groups = lax.div(count + (WGMMA_ROWS - 1), WGMMA_ROWS)

        def first_keys(group: Array | int) -> Int[Array, " 64"]:
            """The vector of each block's first key, or one so negative that all 8 are."""
            column = group * WGMMA_ROWS + paired_rows(iota(WGMMA_ROWS, ROWS))
            block = jnp.clip(ops.take(refs["blocks"].at[span], first + column, ROWS), 0, last_block)
            return jnp.where(column < count, block * BLOCK_SIZE * kv_heads + kv_head, -(2**30))

        def fetch(vectors: Int[Array, " 64"], key: int) -> Float[Array, " 64"]:
            vectors += key * kv_heads
            ops.copy_rows(refs["keys"], vectors, key_buffer.at[key % stages])
            ops.end_group()
            if key_scales is None:
                return plgpu.layout_cast(jnp.ones(WGMMA_ROWS, jnp.float32), ROWS)
            return ops.take(refs["scales"], vectors, ROWS)

        @pl.when(count > 0)
        def _score() -> None:
            plgpu.copy_gmem_to_smem(refs["q"].at[span, kv_head], q_buffer, q_ready)
            vectors = first_keys(0)
            scales = [fetch(vectors, key) for key in range(stages - 1)]
            plgpu.barrier_wait(q_ready)

            def one_group(group: Array, carry: tuple[Array, list]) -> tuple[Array, list]:
                (vectors, scales), following = carry, first_keys(group + 1)
                best = plgpu.layout_cast(jnp.full((WGMMA_ROWS, width), -jnp.inf), MATRIX)
                for key in range(BLOCK_SIZE):
                    ops.wait_groups(stages - 2)
                    beyond, ahead = divmod(key + stages - 1, BLOCK_SIZE)
                    scale, *scales = *scales, fetch(following if beyond else vectors, ahead)
                    dots = dot_rows(key_buffer.at[key % stages], q_buffer)
                    best = jnp.maximum(best, dots * down(scale, dots))
                weight = plgpu.load(
                    refs["weights"].at[span, kv_head], layout=COLUMNS, optimized=False
                )
                logits = jnp.clip(best * across(weight, best), -_LARGEST, _LARGEST)
                columns = pl.ds(first + group * WGMMA_ROWS, WGMMA_ROWS)
                ops.put_transposed_pairs(out.at[span, kv_head, :, columns], logits)
                return following, scales

            lax.fori_loop(0, groups, one_group, (vectors, scales))
            ops.wait_groups(0)

    refs = {
        "q": pad_axis(q, 2, width),
        "weights": pad_axis(weights, 2, width),
        "keys": key_pages.reshape(-1, head_dim),
        "scales": None if key_scales is None else key_scales.reshape(-1),
        "blocks": blocks,
        "counts": (blocks >= 0).sum(1),
    }
    return launch(
        body,
        "dsa_block_logits",
        card,
        {"kv_head": kv_heads, "work": parts * spans},
        out_type=jax.ShapeDtypeStruct((spans, kv_heads, width, parts * part_blocks), jnp.float16),
        scratch_types=[
            operand_buffer((width, head_dim), q.dtype),
            operand_buffer((stages, WGMMA_ROWS, head_dim), q.dtype),
            plgpu.Barrier(),
        ],
    )({name: x for name, x in refs.items() if x is not None})[:, :, :queries, : blocks.shape[1]]
