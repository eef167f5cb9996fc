"""Moves rows of 32 bfloat16 between wgmma's registers and global memory, 16 bytes a thread.

In memory a row's columns are in the order of the threads that hold them. So only `load_rows` can
read what `store_rows` wrote.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics, thread_index, thread_words
from dsa_jax.pallas_kernels.common.mosaic.launch import MATRIX, PER_ROW, WGMMA_ROWS, Ref
from dsa_jax.pallas_kernels.common.mosaic.simt import (
    READ_ONLY_REF,
    ThreadBlock,
    Word,
    address,
    int_type,
    ptx,
)

COLUMNS = 32


def _addresses(ref: Any, rows: Any) -> list[Word]:
    """Where this thread's part of each of its two rows lies."""
    base = address(ref) + ((thread_index() & 3) * 16).to_int64()
    return [base + row.to_int64() * (2 * COLUMNS) for row in thread_words(rows)]


def store_rows(
    ops: Intrinsics, ref: Ref, rows: Int[Array, " 64"], values: Float[Array, "64 32"]
) -> None:
    """Stores `ref[rows] = values`. The rows must be in range."""
    if ops.interpreted:
        return ops.scatter_rows(ref, rows, values)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, MATRIX))
    def store(_: Any, target: Any, rows: Any, values: Any) -> None:
        for at, pairs in zip(
            _addresses(target, rows), values.registers.reshape(-1, 2).T, strict=True
        ):
            words = [Word(utils.bitcast(pair, int_type(32))) for pair in pairs]
            ptx("st.global.v4.b32 [{}], {{{}, {}, {}, {}}};", at, *words)

    store(ref, plgpu.layout_cast(rows, PER_ROW), plgpu.layout_cast(values, MATRIX))


def load_rows(ops: Intrinsics, ref: Ref, rows: Int[Array, " 64"]) -> Float[Array, "64 32"]:
    """Loads `ref[rows]`. The rows must be in range."""
    if ops.interpreted:
        return ops.gather_rows(ref, rows)
    result = plgpu.ShapeDtypeStruct((WGMMA_ROWS, COLUMNS), jnp.bfloat16, MATRIX)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, PER_ROW), return_type=result)
    def load(_: Any, source: Any, rows: Any) -> Any:
        pair = ir.VectorType.get([2], source.type.element_type)
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(result.shape), object)
        for half, at in enumerate(_addresses(source, rows)):
            for i, word in enumerate(ThreadBlock().load_global(at, 16)):
                registers.reshape(-1, 2)[i, half] = utils.bitcast(word.value, pair)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return load(ref, plgpu.layout_cast(rows, PER_ROW))
