"""The streaming kernel's steps that need per-thread PTX, each with a form for the interpreter.

In wgmma's register layout, a thread holds rows r and r + 8 of the 64, and in each of them two
adjacent columns out of every 8.
"""

import functools
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import ASYNC_COPY, thread_index, thread_words
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
    PER_COLUMN,
    Ref,
    matmul_nt,
    operand_transforms,
)
from dsa_jax.pallas_kernels.common.mosaic.simt import (
    READ_ONLY_REF,
    ThreadBlock,
    Word,
    address,
    fp8_pair_to_bf16,
    ptx,
)
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE
from dsa_jax.pallas_kernels.matmul.reference import swiglu

_SCALAR = plgpu.Layout.WG_SPLAT(())
_ONE_BITS, _SIGN_BIT = 0x3F800000, -(1 << 31)  # Of a float32.


def async_gather_columns(
    x: Ref,
    rows: Int[Array, " rows"],
    last_row: int,
    first_column: Int[Array, ""],
    buffer: Ref,
    card: Card,
) -> None:
    """Starts a `cp.async` of 256 bfloat16 columns of `x[rows]`.

    Rows are clipped to `last_row`, and columns past the end become zeros.
    """
    assert buffer.shape[1] == 256 and buffer.dtype == jnp.bfloat16
    rows = jnp.clip(rows, 0, last_row)
    if card.interpreted:
        columns = first_column + jnp.arange(256)
        buffer[...] = x[...][rows].at[:, columns].get(mode="fill", fill_value=0)
        return
    buffer_type = plgpu.RefType(operand_transforms(256, buffer.dtype))

    @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, PER_COLUMN, _SCALAR, buffer_type))
    def copy(_: Any, source: Any, rows: Any, first_column: Any, target: Any) -> None:
        # The 32 threads that hold a row's number each copy 16 bytes of it.
        cta, thread = ThreadBlock(), thread_index() & 127
        chunk = thread >> 2
        column = Word(first_column.registers.item()) + 8 * chunk
        origin = cta.advance(address(source), cta.minimum(column, x.shape[1] - 8), 2)
        size = cta.select(column < x.shape[1], 16, 0)
        for i, row in enumerate(thread_words(rows)):
            # The buffer is made of tiles of 8 rows and 128 bytes. The XOR is their swizzle.
            tile, line = 4 * (i // 2) + (chunk >> 3), 2 * (thread & 3) + i % 2
            to = address(target) + 1024 * tile + 128 * line + 16 * ((chunk & 7) ^ line)
            ptx(ASYNC_COPY, to, cta.advance(origin, row, 2 * x.shape[1]), size)

    copy(x, rows, first_column, buffer)


def mixed_matmul_nt(weights: Ref, x: Ref, card: Card) -> Float[Array, "64 rows"]:
    """Computes `weights @ x.T` for operand buffers of one group, in FP8 and in bfloat16."""
    if card.interpreted:
        return weights[...].astype(jnp.float32) @ x[...].astype(jnp.float32).T
    return matmul_nt(_load_as_bf16(weights), x)


def _load_as_bf16(weights: Ref) -> Float[Array, "64 128"]:
    """Loads one group of FP8 weights into registers, as wgmma's bfloat16 left operand."""
    result = plgpu.ShapeDtypeStruct(weights.shape, jnp.bfloat16, MATRIX)
    buffer_type = plgpu.RefType(operand_transforms(GROUP_SIZE, FP8))

    @plgpu.inline_mgpu(arg_types=(buffer_type,), return_type=result)
    def load(_: Any, source: Any) -> Any:
        bytes_per_8_rows = source.type.get_strides_and_offset()[0][0]
        thread = thread_index() & 127
        row = (thread >> 2) & 7
        first = address(source) + (thread >> 5) * (2 * bytes_per_8_rows) + row * GROUP_SIZE
        first = first + (thread & 3) * 2
        # The XOR undoes the swizzle, which permutes a row's 16-byte chunks.
        chunks = [first + 16 * (row ^ i) for i in range(GROUP_SIZE // 16)]
        pair_type = ir.VectorType.get([2], ir.BF16Type.get())
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(result.shape), object)
        by_place = registers.reshape(len(chunks), 2, 2)
        # All loads come first, so that they are in flight together.
        for at in np.ndindex(by_place.shape):
            chunk, right_half, lower_row = at
            offset = lower_row * bytes_per_8_rows + 8 * right_half
            [by_place[at]] = ptx("ld.shared.u16 {}, [{}];", chunks[chunk] + offset, results=1)
        for at, pair in np.ndenumerate(by_place):
            by_place[at] = llvm.bitcast(pair_type, fp8_pair_to_bf16(pair).value)
        return mgpu.FragmentedArray(
            _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return load(weights)


def store_cluster_sum(
    out: Ref,
    partial: Float[Array, "64 rows"],
    scratch: Ref,
    first_row: Int[Array, ""],
    first_channel: Int[Array, ""],
    rank: Int[Array, ""],
    splits: int,
    gated: bool,
    card: Card,
) -> None:
    """Sums `partial` over a cluster, and stores its transpose to the part of `out` that exists.

    Each CTA leaves its registers in `scratch`, and adds up a share of them from all CTAs. The order
    is fixed, so reruns are bit-identical. With `gated`, it stores the sum's `swiglu`: the first 64
    threads hold the gate, and the others the value.
    """
    if card.interpreted:
        assert splits == 1, "the interpreter has no distributed shared memory"
        result = partial.T.astype(out.dtype)
        _interpreted_store(out, swiglu(result) if gated else result, first_row, first_channel)
        return
    parts = 2 if gated else 1
    part_threads = 128 // parts

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MATRIX, plgpu.RefType(), *[_SCALAR] * 3))
    def store(_: Any, target: Any, values: Any, shared: Any, *scalars: Any) -> None:
        first_row, first_channel, rank = (Word(x.registers.item()) for x in scalars)
        cta, thread, words = ThreadBlock(shared), thread_index() & 127, thread_words(values)
        holder = thread & (part_threads - 1)  # The thread whose registers this one sums.
        first_row = first_row + (holder & 3) * 2
        first_channel = first_channel + (holder >> 5) * 16 + ((holder >> 2) & 7)

        def store_register(i: Word, value: Word, when: Word) -> None:
            """Stores the holder's i-th register of the result."""
            row = first_row + (i >> 2) * 8 + (i & 1)
            channel = first_channel + (i & 2) * 4
            pointer = cta.advance(cta.advance(address(target), row, 2 * out.shape[1]), channel, 2)
            in_range = when & (row < out.shape[0]) & (channel < out.shape[1])
            ptx("st.global.b16 [{}], {};", pointer, _to_bf16(value) >> 16, when=in_range)

        def load_terms(i: Word, part: int) -> list[Word]:
            at = 4 * (128 * cta.minimum(i, len(words) - 1) + part * part_threads + holder)
            peers = range(splits) if splits > 1 else [None]
            return [cta.load_shared(at, peer=peer)[0] for peer in peers]

        if splits * parts == 1:
            for i, word in enumerate(words):
                store_register(cta.word(i), word, thread >= 0)
            return
        for i, word in enumerate(words):
            cta.store_shared(4 * (128 * i + thread), [word])
        if splits > 1:
            cta.cluster_barrier()
        else:
            cta.barrier()
        first_own = rank * parts + thread // part_threads
        own = [first_own + i for i in range(0, len(words), splits * parts)]
        terms = [[load_terms(i, part) for part in range(parts)] for i in own]
        for index, by_part in zip(own, terms, strict=True):
            sums = [functools.reduce(functools.partial(cta.float_op, "add"), x) for x in by_part]
            store_register(index, _swiglu(cta, *sums) if gated else sums[0], index < len(words))
        if splits > 1:  # A CTA must not exit while another still reads its shared memory.
            ptx("barrier.cluster.arrive.relaxed.aligned;")
            ptx("barrier.cluster.wait.aligned;")

    store(out, partial, scratch, first_row, first_channel, rank)


def _to_bf16(x: Word) -> Word:
    """Rounds a float32 to bfloat16, which is the upper half of the float32 that it returns."""
    return ptx("cvt.rn.bf16x2.f32 {}, {}, {};", x, 0, results=1)[0]


def _swiglu(cta: ThreadBlock, gate: Word, value: Word) -> Word:
    gate, value = _to_bf16(gate), _to_bf16(value)
    denominator = cta.float_op("add", cta.float_exp(gate ^ _SIGN_BIT), _ONE_BITS)
    [silu] = ptx("div.approx.f32 {}, {}, {};", gate, denominator, results=1)
    return cta.float_op("mul", silu, value)


def _interpreted_store(
    out: Ref, values: Float[Array, "R C"], first_row: Int[Array, ""], first_column: Int[Array, ""]
) -> None:
    """Stores what fits. A store's size is static, so each size at an edge has its own branch."""
    (max_rows, max_columns), (all_rows, all_columns) = values.shape, out.shape
    row_sizes = {min(max_rows, all_rows), all_rows % max_rows or max_rows}
    column_sizes = {min(max_columns, all_columns), all_columns % max_columns or max_columns}
    rows_left = jnp.minimum(max_rows, all_rows - first_row)
    columns_left = jnp.minimum(max_columns, all_columns - first_column)
    for rows, columns in itertools.product(row_sizes, column_sizes):

        @pl.when((rows_left == rows) & (columns_left == columns))
        def _(rows: int = rows, columns: int = columns) -> None:
            out[pl.ds(first_row, rows), pl.ds(first_column, columns)] = values[:rows, :columns]
