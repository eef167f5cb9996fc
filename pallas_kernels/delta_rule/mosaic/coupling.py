"""Computes the two matrices by which the rows of a chunk act on each other, on Hopper.

wgmma's M is 64, so a CTA takes two heads, as the diagonal blocks of one matrix. Both are of one
chunk, since a NaN in one block spreads to the other.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    full,
    iota,
    launch,
    matmul_nt,
    operand_buffer,
    per_column,
    per_row,
)
from dsa_jax.pallas_kernels.delta_rule.contract import CHUNK_ROWS, Coupling, Inputs

_SQUARE = WGMMA_ROWS, WGMMA_ROWS

type _Square = Float[Array, "64 64"]


def couple(rows: Inputs, decays: Float[Array, "S H T"], card: Card) -> Coupling:
    (chunks, heads, _), (_, key_heads, _, key_dim) = decays.shape, rows.k.shape
    per_chunk, per_key = heads * CHUNK_ROWS, heads // key_heads * CHUNK_ROWS
    ops = Intrinsics(card.interpreted)

    def body(refs: dict[str, Ref], solver: Ref, attention: Ref, q: Ref, k: Ref, *rest: Ref) -> None:
        chunk, pair = lax.axis_index("chunk"), lax.axis_index("pair")

        def flat_rows(layout: Any) -> Int[Array, " 64"]:
            """Counted over all chunks and heads. An odd last head is paired with its last row."""
            within = pair * WGMMA_ROWS + iota(WGMMA_ROWS, layout)
            return chunk * per_chunk + jnp.minimum(within, per_chunk - 1)

        own = flat_rows(PER_ROW)
        key_rows = lax.div(own, per_key) * CHUNK_ROWS + lax.rem(own, CHUNK_ROWS)
        ops.async_gather_rows(refs["q"], key_rows, q)
        ops.async_gather_rows(refs["k"], key_rows, k)
        ops.commit_group()

        row, column = (plgpu.broadcasted_iota(jnp.int32, _SQUARE, i, layout=MATRIX) for i in (0, 1))

        def of_row(name: str) -> _Square:
            return per_row(ops.gather(refs[name], own, PER_ROW), row)

        def of_column(name: str) -> _Square:
            return per_column(ops.gather(refs[name], flat_rows(PER_COLUMN), PER_COLUMN), row)

        def store(target: Ref, blocks: _Square) -> None:
            stacked = blocks[:, :CHUNK_ROWS] + blocks[:, CHUNK_ROWS:]
            exists = pair * WGMMA_ROWS + iota(WGMMA_ROWS, PER_ROW) < per_chunk
            ops.scatter_rows(target, jnp.where(exists, own, -1), stacked.astype(jnp.float16))

        causal = (row >= column) & ((row ^ column) < CHUNK_ROWS)
        pair_decay = jnp.exp(of_row("decays") - of_column("decays"))
        ops.wait_group(0)
        store(attention, jnp.where(causal, matmul_nt(q, k) * pair_decay, 0))
        below = jnp.where(causal, matmul_nt(k, k) * pair_decay * of_row("beta"), 0)
        store(solver, _invert_unit_lower(below, ops, *rest))

    out_type = jax.ShapeDtypeStruct((decays.size, CHUNK_ROWS), jnp.float16)
    kernel = launch(
        body,
        "dsa_delta_coupling",
        card,
        {"pair": cdiv(heads, 2), "chunk": chunks},
        out_type=[out_type, out_type],
        scratch_types=[operand_buffer((WGMMA_ROWS, key_dim), jnp.float16)] * 2
        + [operand_buffer(_SQUARE, jnp.float16)] * 3,
    )
    operands = {"q": rows.q.reshape(-1, key_dim), "k": rows.k.reshape(-1, key_dim)}
    matrices = kernel(operands | {"beta": rows.beta.ravel(), "decays": decays.ravel()})
    return Coupling._make(x.reshape(*decays.shape, CHUNK_ROWS) for x in matrices)


def _invert_unit_lower(a: _Square, ops: Intrinsics, a_smem: Ref, *buffers: Ref) -> _Square:
    """Inverts `I + tril(a, -1)` as the reference does, by merging blocks that double in size."""
    row, column = (plgpu.broadcasted_iota(jnp.int32, _SQUARE, i, layout=MATRIX) for i in (0, 1))
    zeros = full(_SQUARE, 0, MATRIX)

    def lower_left(x: _Square, width: int) -> _Square:
        """Of each diagonal block of twice this width, the lower left quarter."""
        differing_bits = row ^ column
        is_inside = (row > column) & (differing_bits >= width) & (differing_bits < 2 * width)
        return jnp.where(is_inside, x, 0)

    a_smem[...] = a.astype(jnp.float16)
    inverse = jnp.where(row == column, 1, zeros) - lower_left(a, 1)
    for level in range(1, CHUNK_ROWS.bit_length() - 1):
        rounded, buffer = inverse.astype(jnp.float16), buffers[level % 2]
        buffer[...] = rounded
        plgpu.commit_smem()
        step = lower_left(ops.wgmma_accumulate(zeros, rounded, a_smem), 2**level)
        inverse = ops.wgmma_accumulate(inverse, (-step).astype(jnp.float16), buffer)
    return inverse
