"""Gathers, scatters and `cp.async` copies, which Pallas lacks or cannot interpret.

Each is a few PTX instructions on a GPU. Each also has a `jax.numpy` form for Pallas's interpreter,
so that the kernels built on them can be checked without a GPU.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector
from jaxtyping import Array, Bool, Float, Int, Shaped

from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
    PER_ROW,
    Ref,
    operand_transforms,
    swizzle_bytes,
)
from dsa_jax.pallas_kernels.common.mosaic.simt import (
    READ_ONLY_REF,
    ThreadBlock,
    Word,
    address,
    int_type,
    ptx,
)

# With an L2 cache hint, this compiles to an illegal instruction for rows of 64 bytes.
ASYNC_COPY = "cp.async.cg.shared.global [{}], [{}], 16, {};"
_IDLE_BRANCH = """{{
    .reg .pred is_zero;
    .reg .b32 now;
    AGAIN: mov.u32 now, %clock;
    setp.eq.u32 is_zero, now, 0;
    @is_zero bra.uni AGAIN;
}}"""
_SCALAR = plgpu.Layout.WG_SPLAT(())


def thread_index() -> Word:
    """`threadIdx.x`, which the compiler may hoist and reuse, unlike `ThreadBlock.thread`."""
    return Word(utils.thread_idx())


def _elements(register: Any) -> Iterator[Any]:
    """The scalars in a register, which may hold a vector."""
    if isinstance(register.type, ir.VectorType):
        yield from (vector.extract(register, [], [i]) for i in range(register.type.shape[0]))
    else:
        yield register


def thread_words(array: Any) -> list[Word]:
    """This thread's elements of a 32-bit array, in register order."""
    values = (x for register in array.registers.flat for x in _elements(register))
    return [Word(utils.bitcast(x, int_type(32))) for x in values]


def _chosen_rows(refs: Sequence[Any], which: Any) -> tuple[Word, int]:
    """The address of one of these matrices, and the bytes from each row of them to the next."""
    base, [index] = address(refs[0]), thread_words(which)
    for i, ref in enumerate(refs[1:], 1):
        base = Word(arith.select((index >= i).value, address(ref).value, base.value))
    stride, _ = refs[0].type.get_strides_and_offset()[0]
    return base, stride * utils.bytewidth(refs[0].type.element_type)


def paired_rows(row: Any) -> Any:
    """Renumbers wgmma's rows so that the two that a thread holds, r and r + 8, are adjacent."""
    return (row & ~15) | ((row & 7) << 1) | ((row >> 3) & 1)


@dataclasses.dataclass(frozen=True)
class Intrinsics:
    """The operations, as PTX or, if `interpreted`, in `jax.numpy`."""

    interpreted: bool

    def gather(self, ref: Ref, indices: Int[Array, "*S"], layout: Any) -> Shaped[Array, "*S"]:
        """Loads `ref[indices]` from a flat global ref of 16 or 32 bits. Indices are clipped."""
        indices = jnp.clip(indices, 0, ref.shape[0] - 1)
        if self.interpreted:
            return ref[...][indices]
        result = plgpu.ShapeDtypeStruct(indices.shape, ref.dtype, layout)

        @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, layout), return_type=result)
        def load(_: Any, source: Any, indices: Any) -> Any:
            dtype, base, size = source.type.element_type, address(source), ref.dtype.itemsize
            registers = np.empty_like(indices.registers)
            for at, register in np.ndenumerate(indices.registers):
                pointers = (base + Word(i).to_int64() * size for i in _elements(register))
                code = f"ld.global.nc.u{8 * size} {{}}, [{{}}];"
                words = [ptx(code, pointer, results=1)[0].value for pointer in pointers]
                if size == 2:
                    words = [arith.trunci(int_type(16), word) for word in words]
                values = [utils.bitcast(word, dtype) for word in words]
                registers[at] = vector.from_elements(
                    ir.VectorType.get([len(values)], dtype), values
                )
            signed = utils.is_signed(ref.dtype)
            return mgpu.FragmentedArray(
                _registers=registers, _layout=indices.layout, _is_signed=signed
            )

        return load(ref, plgpu.layout_cast(indices, layout))

    def dot(
        self, a: Float[Array, " 128"], b: Float[Array, " 128"], layout: Any
    ) -> Float[Array, ""]:
        """The dot product of two float32 vectors, of which each thread holds one element.

        In `(a * b).sum()` a thread would fuse its product into the first addition. The lanes' sums
        would then differ in their last bit, and Mosaic has them all store theirs to one word.
        """
        if self.interpreted:
            return (a * b).sum()
        result = plgpu.ShapeDtypeStruct(a.shape, a.dtype, layout)

        @plgpu.inline_mgpu(arg_types=(layout, layout), return_type=result)
        def multiply(_: Any, a: Any, b: Any) -> Any:
            product = ThreadBlock().float_op("mul", *thread_words(a), *thread_words(b))
            value = utils.bitcast(product.value, a.mlir_dtype)
            return mgpu.FragmentedArray.splat(value, a.shape, a.layout)

        return multiply(plgpu.layout_cast(a, layout), plgpu.layout_cast(b, layout)).sum()

    def gather_rows(self, ref: Ref, rows: Int[Array, " 64"]) -> Shaped[Array, "64 D"]:
        """Loads `ref[rows]` from a global ref of floats, as a matrix. Rows are clipped."""
        rows = jnp.clip(rows, 0, ref.shape[0] - 1)
        if self.interpreted:
            return ref[...][rows]
        size = ref.dtype.itemsize
        result = plgpu.ShapeDtypeStruct((64, ref.shape[1]), ref.dtype, MATRIX)

        @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, PER_ROW), return_type=result)
        def load(_: Any, source: Any, rows: Any) -> Any:
            # A thread holds two adjacent columns out of every 8, in two rows.
            pair = ir.VectorType.get([2], source.type.element_type)
            origin = utils.memref_ptr(source)
            base = address(source) + ((thread_index() & 3) * 2 * size).to_int64()
            registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(result.shape), object)
            for half, row in enumerate(thread_words(rows)):
                start = base + row.to_int64() * (ref.shape[1] * size)
                for i in range(ref.shape[1] // 8):
                    at = llvm.inttoptr(origin.type, (start + 8 * size * i).value)
                    registers.reshape(-1, 2)[i, half] = llvm.load(pair, at, alignment=2 * size)
            return mgpu.FragmentedArray(
                _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
            )

        return load(ref, plgpu.layout_cast(rows, PER_ROW))

    def scatter(self, ref: Ref, indices: Int[Array, " 64"], values: Shaped[Array, " 64"]) -> None:
        """Stores `ref[indices] = values` to a flat 32-bit ref. Negative indices are skipped."""
        if self.interpreted:
            return _interpreted_scatter(ref, indices, values)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, PER_ROW))
        def store(_: Any, target: Any, indices: Any, values: Any) -> None:
            base = address(target)
            for i, value in zip(thread_words(indices), thread_words(values), strict=True):
                ptx("st.global.b32 [{}], {};", base + i.to_int64() * 4, value, when=i >= 0)

        store(ref, plgpu.layout_cast(indices, PER_ROW), plgpu.layout_cast(values, PER_ROW))

    def load_transposed(self, refs: Sequence[Ref], which: Int[Array, ""]) -> Float[Array, "M N"]:
        """Loads `refs[which][...].view(float32).T` from global refs of any dtype, as a matrix."""
        if self.interpreted:
            return lax.switch(which, [lambda x=x: x[...].view(jnp.float32).T for x in refs])
        shape = refs[0].shape[1] * refs[0].dtype.itemsize // 4, refs[0].shape[0]
        result = plgpu.ShapeDtypeStruct(shape, jnp.float32, MATRIX)
        arg_types = *[plgpu.RefType()] * len(refs), _SCALAR, MATRIX, MATRIX

        @plgpu.inline_mgpu(arg_types=arg_types, return_type=result)
        def load(_: Any, *arguments: Any) -> Any:
            *sources, which, rows, columns = arguments
            dtype, origin = ir.F32Type.get(), utils.memref_ptr(sources[0])
            (base, stride), values = _chosen_rows(sources, which), []
            for row, column in zip(thread_words(rows), thread_words(columns), strict=True):
                at = base + column.to_int64() * stride + row.to_int64() * 4
                values.append(llvm.load(dtype, llvm.inttoptr(origin.type, at.value)))
            registers = np.empty_like(rows.registers)
            for i, at_register in enumerate(np.ndindex(registers.shape)):
                pair = values[2 * i : 2 * i + 2]
                registers[at_register] = vector.from_elements(ir.VectorType.get([2], dtype), pair)
            return mgpu.FragmentedArray(_registers=registers, _layout=rows.layout, _is_signed=None)

        ids = (plgpu.broadcasted_iota(jnp.int32, shape, i, layout=MATRIX) for i in (0, 1))
        return load(*refs, which, *ids)

    def store_transposed(self, ref: Ref, values: Shaped[Array, "M N"]) -> None:
        """Stores `ref[...] = values.T[:len(ref)]` to a global ref of 32-bit values."""
        self.store_transposed_among([ref], jnp.int32(0), values)

    def store_transposed_among(
        self, refs: Sequence[Ref], which: Int[Array, ""], values: Shaped[Array, "M N"]
    ) -> None:
        """As `store_transposed`, into the bytes of `refs[which]`, which may have any dtype."""
        count = refs[0].shape[0]
        if self.interpreted:

            def store_to(ref: Ref) -> None:
                ref[...] = values.T[:count].view(ref.dtype)

            return lax.switch(which, [functools.partial(store_to, ref) for ref in refs])

        @plgpu.inline_mgpu(arg_types=(*[plgpu.RefType()] * len(refs), _SCALAR, *[MATRIX] * 3))
        def store(_: Any, *arguments: Any) -> None:
            base, stride = _chosen_rows(arguments[: len(refs)], arguments[len(refs)])
            for row, column, value in zip(*map(thread_words, arguments[-3:]), strict=True):
                at = base + column.to_int64() * stride + row.to_int64() * 4
                ptx("st.global.b32 [{}], {};", at, value, when=column < count)

        ids = (plgpu.broadcasted_iota(jnp.int32, values.shape, i, layout=MATRIX) for i in (0, 1))
        store(*refs, which, *ids, values)

    def store_among(
        self, refs: Sequence[Ref], which: Int[Array, ""], values: Float[Array, " 128"], layout: Any
    ) -> None:
        """Stores each thread's one float32 into the bytes of `refs[which]`, which are one row."""
        if self.interpreted:
            return self.store_transposed_among(refs, which, values[:, None])

        @plgpu.inline_mgpu(arg_types=(*[plgpu.RefType()] * len(refs), _SCALAR, layout))
        def store(_: Any, *arguments: Any) -> None:
            *targets, which, values = arguments
            at = _chosen_rows(targets, which)[0] + (4 * thread_index()).to_int64()
            ptx("st.global.b32 [{}], {};", at, *thread_words(values))

        store(*refs, which, values)

    def async_copy_among(
        self, refs: Sequence[Ref], which: Int[Array, ""], buffer: Ref, zeros: Bool[Array, ""]
    ) -> None:
        """Starts a `cp.async` of the adjacent bytes of `refs[which]`, or of `zeros`, to float32."""
        if self.interpreted:
            buffer[...] = jnp.where(zeros, 0, self.load_transposed(refs, which).T)
            return

        @plgpu.inline_mgpu(arg_types=(*[plgpu.RefType()] * (len(refs) + 1), _SCALAR, _SCALAR))
        def copy(_: Any, target: Any, *arguments: Any) -> None:
            *sources, which, size = arguments
            to = address(target) + 16 * thread_index()
            start = _chosen_rows(sources, which)[0] + (16 * thread_index()).to_int64()
            for offset in range(0, 4 * math.prod(buffer.shape), 16 * 128):
                ptx(ASYNC_COPY, to + offset, start + offset, *thread_words(size))

        copy(buffer, *refs, which, jnp.where(zeros, 0, 16))

    def store_transposed_f16(self, ref: Ref, values: Shaped[Array, "64 N"]) -> None:
        """Stores `ref[:, paired_rows(arange(64))] = values.T`, rounding float32 to float16."""
        if self.interpreted:
            ref[...] = values[jnp.argsort(paired_rows(jnp.arange(64)))].T.astype(jnp.float16)
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), MATRIX))
        def store(_: Any, target: Any, values: Any) -> None:
            stride, _ = target.type.get_strides_and_offset()[0]
            thread = thread_index() & 127
            base = address(target) + ((thread & 3) * (4 * stride) + (thread >> 2) * 4).to_int64()
            # Of every 8 columns, a thread has two in its upper row and then two in its lower.
            for i, (upper, lower) in enumerate(np.array(thread_words(values)).reshape(-1, 2, 2)):
                for j in range(2):
                    [pair] = ptx("cvt.rn.f16x2.f32 {}, {}, {};", lower[j], upper[j], results=1)
                    ptx("st.global.b32 [{}], {};", base + (8 * i + j) * 2 * stride, pair)

        store(ref, values)

    def scatter_rows(
        self, ref: Ref, rows: Int[Array, " 64"], values: Shaped[Array, "64 D"]
    ) -> None:
        """Stores `ref[rows] = values` to global or shared memory. Negative rows are skipped."""
        if self.interpreted:
            return _interpreted_scatter(ref, rows, values)
        size = values.dtype.itemsize

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, MATRIX))
        def store(_: Any, target: Any, rows: Any, values: Any) -> None:
            # A thread holds two adjacent columns out of every 8, in two rows.
            pairs = values.registers.reshape(-1, 2)
            origin = utils.memref_ptr(target)
            base = (
                Word(llvm.ptrtoint(int_type(64), origin))
                + ((thread_index() & 3) * 2 * size).to_int64()
            )
            for half, row in enumerate(thread_words(rows)):
                start = base + row.to_int64() * (ref.shape[1] * size)
                with utils.when((row >= 0).value):
                    for i, pair in enumerate(pairs[:, half]):
                        at = llvm.inttoptr(origin.type, (start + 8 * size * i).value)
                        llvm.store(pair, at, alignment=2 * size)

        store(ref, plgpu.layout_cast(rows, PER_ROW), plgpu.layout_cast(values, MATRIX))

    def async_gather_rows(self, ref: Ref, rows: Int[Array, " M"], buffer: Ref) -> None:
        """Starts a `cp.async` of `ref[rows]` into an operand buffer. Negative rows become zeros."""
        rows = jnp.minimum(rows, ref.shape[0] - 1)
        if self.interpreted:
            buffer[...] = jnp.where(rows[:, None] < 0, jnp.zeros((), ref.dtype), ref[...][rows])
            return
        row_bytes = ref.shape[1] * ref.dtype.itemsize
        swizzle = swizzle_bytes(ref.shape[1], ref.dtype)
        lanes = swizzle // 16  # This many lanes copy a row together, 16 bytes each.
        target_type = plgpu.RefType(operand_transforms(ref.shape[1], ref.dtype))

        @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, PER_ROW, target_type))
        def copy(_: Any, source: Any, rows: Any, target: Any) -> None:
            cta = ThreadBlock()
            lane, warp = thread_index() & 31, (thread_index() >> 5) & 3
            chunk = lane & (lanes - 1)
            origin = address(source) + (16 * chunk).to_int64()
            # Register i of lanes 4r to 4r + 3 names row r of the warp's i-th group of 8 rows.
            for i, row_register in enumerate(thread_words(rows)):
                group = address(target) + (64 * (i // 2) + 16 * warp + 8 * (i % 2)) * row_bytes
                for first in range(0, 8, 32 // lanes):
                    r = first + lane // lanes
                    row = cta.shuffle(row_register, 4 * r)
                    start = origin + cta.maximum(row, 0).to_int64() * row_bytes
                    # The XOR is the swizzle that wgmma expects.
                    to = group + r * swizzle + 16 * (chunk ^ (r // (8 // lanes)))
                    size = cta.select(row >= 0, 16, 0)  # What is not read is filled with zeros.
                    for offset in range(0, row_bytes, swizzle):
                        ptx(ASYNC_COPY, to + 8 * offset, start + offset, size)

        copy(ref, plgpu.layout_cast(rows, PER_ROW), buffer)

    def prefetch_rows(self, ref: Ref, rows: Int[Array, " 64"]) -> None:
        """Starts to bring `ref[rows]` into L2, if they have 256 bytes or more. Rows are clipped."""
        if self.interpreted:
            return
        rows, size = jnp.clip(rows, 0, ref.shape[0] - 1), ref.shape[1] * ref.dtype.itemsize

        @plgpu.inline_mgpu(arg_types=(READ_ONLY_REF, PER_ROW))
        def prefetch(_: Any, source: Any, rows: Any) -> None:
            place = (thread_index() & 3) * 64
            for row in thread_words(rows):
                start = address(source) + row.to_int64() * size
                # The four threads cover 256 bytes at a time.
                for offset in (min(x, size - 256) for x in range(0, size, 256) if size >= 256):
                    ptx("prefetch.global.L2 [{}];", start + (place + offset).to_int64())

        prefetch(ref, plgpu.layout_cast(rows, PER_ROW))

    def wgmma_accumulate(
        self, total: Float[Array, "M N"], left: Float[Array, "M K"], right: Ref
    ) -> Float[Array, "M N"]:
        """Computes `total + left @ right`, accumulating in the registers of `total`."""
        return self.wgmma_accumulate_all((total, left, right))[0]

    def wgmma_accumulate_all(self, *terms: tuple[Array, Array, Ref]) -> list[Float[Array, "M _"]]:
        """`wgmma_accumulate` of each, with one wait for them all."""
        if self.interpreted:
            multiply = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
            totals = [total + multiply(left, right[...]) for total, left, right in terms]
            plgpu.commit_smem()  # Those reads were not wgmma's, so they need a fence before a copy.
            return totals

        def start(sums: list[Ref]) -> None:
            for own, (_, left, right) in zip(sums, terms, strict=True):
                plgpu.wgmma(own, left, right)

        return pl.run_state(start)([plgpu.ACC.init(total) for total, _, _ in terms])

    def wgmma_products(self, left: Float[Array, "M K"], *rights: Ref) -> list[Float[Array, "M _"]]:
        """`left @ right` for each, with one wait, and without filling registers with zeros."""
        shapes = [(len(left), right.shape[1]) for right in rights]
        if self.interpreted:
            terms = zip(map(jnp.zeros, shapes), itertools.repeat(left), rights)
            return self.wgmma_accumulate_all(*terms)

        def multiply(*sums: Ref) -> list[Array]:
            for own, right in zip(sums, rights, strict=True):
                plgpu.wgmma(own, left, right)
            return [own[...] for own in sums]

        return pl.run_scoped(multiply, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))

    def commit_group(self) -> None:
        """Closes the `cp.async` copies started since the last call into one group."""
        self._emit("cp.async.commit_group;")

    def wait_group(self, pending: int) -> None:
        """Waits until wgmma can read all but the latest `pending` groups. Syncs the warpgroup."""
        self._emit(f"cp.async.wait_group {pending};")
        plgpu.commit_smem()

    def end_basic_block(self) -> None:
        """A branch that does nothing. ptxas moves no arithmetic past it."""
        self._emit(_IDLE_BRANCH)

    def _emit(self, code: str) -> None:
        def emit(_: Any) -> None:
            ptx(code)

        if not self.interpreted:
            plgpu.inline_mgpu()(emit)()


def _interpreted_scatter(
    ref: Ref, indices: Int[Array, " N"], values: Shaped[Array, "N ..."]
) -> None:
    # One at a time: rewriting the whole ref would race with the other CTAs.
    @pl.loop(0, len(indices))
    def _(i: Int[Array, ""]) -> None:
        @pl.when(indices[i] >= 0)
        def _() -> None:
            ref[indices[i]] = values[i]
