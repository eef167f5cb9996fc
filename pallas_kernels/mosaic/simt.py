"""Thread-level programming inside `plgpu.inline_mgpu`, for what Pallas cannot express.

A `Word` is one 32-bit integer (or one flag) per CUDA thread. Control flow must be uniform over
the thread block, and threads diverge only through the `when` of a memory operation. The tests
rely on that to run the same programs on NumPy arrays.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, scf

# Every ref that `inline_mgpu` only reads. JAX 0.12 wants to be told.
_READ_ONLY: dict[str, Any] = {
    field.name: False for field in dataclasses.fields(plgpu.RefType) if field.name == "write"
}
INPUT = plgpu.RefType(**_READ_ONLY)

type Operand = Word | int
type State = tuple[Word, ...]


def integer(bits: int) -> ir.Type:
    return ir.IntegerType.get_signless(bits)


def _unwrap(x: Operand, like: ir.Type | None = None) -> Any:
    return x.value if isinstance(x, Word) else utils.c(x, like or integer(32))


def _binary(operation: Callable[..., Any], swap: bool = False) -> Callable[..., "Word"]:
    def method(self: "Word", other: Operand) -> "Word":
        operands = self.value, _unwrap(other, self.value.type)
        return Word(operation(*(operands[::-1] if swap else operands)))

    return method


def _compare(predicate: str) -> Callable[..., "Word"]:
    return _binary(lambda a, b: arith.cmpi(getattr(arith.CmpIPredicate, predicate), a, b))


class Word:
    """A signed, wrapping integer in a register. `//` is for non-negative values."""

    def __init__(self, value: Any) -> None:
        self.value = value

    __add__ = __radd__ = _binary(arith.addi)
    __sub__, __rsub__ = _binary(arith.subi), _binary(arith.subi, swap=True)
    __mul__ = __rmul__ = _binary(arith.muli)
    __floordiv__, __rfloordiv__ = _binary(arith.divui), _binary(arith.divui, swap=True)
    __lshift__, __rlshift__ = _binary(arith.shli), _binary(arith.shli, swap=True)
    __rshift__ = _binary(arith.shrsi)
    __and__, __or__, __xor__ = _binary(arith.andi), _binary(arith.ori), _binary(arith.xori)
    __lt__, __le__, __gt__, __ge__ = map(_compare, ("slt", "sle", "sgt", "sge"))
    __eq__, __ne__ = _compare("eq"), _compare("ne")  # type: ignore[assignment]

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value until the kernel runs")

    def wide(self) -> "Word":
        """The same number in 64 bits, for addresses."""
        return Word(arith.extsi(integer(64), self.value))


def address(ref: Any) -> Word:
    """The byte address of a memref: 32 bits in shared memory, 64 in global memory."""
    bits = 32 if utils.is_smem_ref(ref) else 64
    return Word(llvm.ptrtoint(integer(bits), utils.memref_ptr(ref)))


def ptx(code: str, *operands: Operand, results: int = 0, when: Word | None = None) -> list[Word]:
    """One PTX statement. Each `{}` takes a 32-bit result register, and then an operand."""
    values = [_unwrap(x) for x in operands]
    code = code.format(*(f"${i}" for i in range(results + len(values))))
    if when is not None:
        code = f"@${results + len(values)} {code}"
        values.append(when.value)
    kinds = ["=r"] * results + [{1: "b", 32: "r", 64: "l"}[x.type.width] for x in values]
    i32 = integer(32)
    types = {0: ir.Type.parse("!llvm.void"), 1: i32}
    result_type = types.get(results) or llvm.StructType.get_literal([i32] * results)
    out: Any = llvm.inline_asm(result_type, values, code, ",".join(kinds), has_side_effects=True)
    if results == 1:
        return [Word(out)]
    return [Word(llvm.extractvalue(i32, out, [i])) for i in range(results)]


def _vector(count: int) -> str:
    """The type suffix and register list of an access to `count` words."""
    return ".b32 {}" if count == 1 else f".v{count}.b32 {{{{{', '.join(['{}'] * count)}}}}}"


class ThreadBlock:
    """The instructions of one thread block. Addresses count bytes."""

    def __init__(self, shared: Any = None) -> None:
        self._shared = 0 if shared is None else address(shared)

    @property
    def thread(self) -> Word:
        # Read afresh at each use, or LLVM hoists all that derives from it and fills the registers.
        return ptx("mov.u32 {}, %tid.x;", results=1)[0]

    def word(self, x: Operand) -> Word:
        return Word(_unwrap(x))

    def select(self, flag: Word, yes: Operand, no: Operand) -> Word:
        return Word(arith.select(flag.value, _unwrap(yes), _unwrap(no)))

    def minimum(self, a: Operand, b: Operand) -> Word:
        return Word(arith.minsi(_unwrap(a), _unwrap(b)))

    def maximum(self, a: Operand, b: Operand) -> Word:
        return Word(arith.maxsi(_unwrap(a), _unwrap(b)))

    def unsigned_shift(self, x: Word, bits: Operand) -> Word:
        return Word(arith.shrui(x.value, _unwrap(bits)))

    def unsigned_below(self, x: Word, limit: Operand) -> Word:
        return Word(arith.cmpi(arith.CmpIPredicate.ult, x.value, _unwrap(limit)))

    def popcount(self, x: Word) -> Word:
        return Word(llvm.intr_ctpop(x.value))

    def float_at_least(self, a: Word, b: Word) -> Word:
        """a >= b, for the float32 values that have these bits."""
        a_float, b_float = (arith.bitcast(ir.F32Type.get(), x.value) for x in (a, b))
        return Word(arith.cmpf(arith.CmpFPredicate.OGE, a_float, b_float))

    def low_bits(self, pointer: Word) -> Word:
        return Word(arith.trunci(integer(32), pointer.value))

    def advance(self, pointer: Word, count: Operand, stride: int) -> Word:
        """The global address `count * stride` bytes further on."""
        return pointer + self.word(count).wide() * stride

    def read(self, pointer: Word, size: int) -> list[Word]:
        """The words at a global address that no kernel is writing. Two bytes are one word."""
        if size == 2:
            return ptx("ld.global.nc.u16 {}, [{}];", pointer, results=1)
        code = f"ld.global.nc.L1::no_allocate{_vector(size // 4)}, [{{}}];"
        return ptx(code, pointer, results=size // 4)

    def prefetch(self, pointer: Word, size: Word, when: Word) -> None:
        """Starts bringing a multiple of 16 bytes into L2."""
        ptx("cp.async.bulk.prefetch.L2.global [{}], {};", pointer, size, when=when)

    def write(self, pointer: Word, value: Operand, when: Word) -> None:
        ptx("st.global.b32 [{}], {};", pointer, value, when=when)

    def _pointer(self, at: Operand, peer: Operand | None) -> tuple[str, Operand]:
        if peer is None:
            return "shared", self._shared + at
        [mapped] = ptx("mapa.shared::cluster.u32 {}, {}, {};", self._shared + at, peer, results=1)
        return "shared::cluster", mapped

    def load(self, at: Operand, count: int = 1, peer: Operand | None = None) -> list[Word]:
        """Words of shared memory: this block's, or that of block `peer` in the cluster."""
        words = []
        for first in range(0, count, 4):
            space, pointer = self._pointer(at + 4 * first, peer)
            size = min(count - first, 4)
            words += ptx(f"ld.{space}{_vector(size)}, [{{}}];", pointer, results=size)
        return words

    def store(
        self,
        at: Operand,
        words: Sequence[Operand],
        when: Word | None = None,
        peer: Operand | None = None,
    ) -> None:
        for first in range(0, len(words), 4):
            space, pointer = self._pointer(at + 4 * first, peer)
            part = words[first : first + 4]
            suffix, registers = _vector(len(part)).split(" ", 1)
            ptx(f"st.{space}{suffix} [{{}}], {registers};", pointer, *part, when=when)

    def fetch_add(self, at: Operand, amount: Word, when: Word) -> Word:
        """The counter's old value, which is undefined where `when` is false."""
        code = "atom.relaxed.cta.shared.add.u32 {}, [{}], {};"
        return ptx(code, self._shared + at, amount, results=1, when=when)[0]

    def increment(self, at: Word, when: Word) -> None:
        ptx("red.relaxed.cta.shared.add.u32 [{}], 1;", self._shared + at, when=when)

    def set_bits(self, at: Word, bits: Word, when: Word) -> None:
        ptx("red.relaxed.cta.shared.or.b32 [{}], {};", self._shared + at, bits, when=when)

    def from_lane(self, x: Word, lane: Operand) -> Word:
        """`x` of another thread in this warp. `lane` wraps at 32."""
        return ptx("shfl.sync.idx.b32 {}, {}, {}, 31, 0xffffffff;", x, lane, results=1)[0]

    def warp_sum(self, x: Word) -> Word:
        return ptx("redux.sync.add.s32 {}, {}, 0xffffffff;", x, results=1)[0]

    def barrier(self) -> None:
        ptx("bar.sync 0;")

    def cluster_barrier(self) -> None:
        ptx("barrier.cluster.arrive.aligned;")
        ptx("barrier.cluster.wait.aligned;")

    def branch(
        self, flag: Word, then: Callable[[], None], otherwise: Callable[[], None] = lambda: None
    ) -> None:
        op = scf.IfOp(flag.value)  # type: ignore[call-arg]
        blocks = op.regions[0].blocks[0], op.regions[1].blocks.append()
        for block, body in zip(blocks, (then, otherwise), strict=True):
            with ir.InsertionPoint(block):
                body()
                scf.yield_([])

    def repeat(
        self, test: Callable[..., Word], body: Callable[..., State], *initial: Operand
    ) -> State:
        """`while test(*state): state = body(*state)`."""
        values = [_unwrap(x) for x in initial]
        types = [x.type for x in values]
        op = scf.WhileOp(types, values)
        before, after = op.before.blocks.append(*types), op.after.blocks.append(*types)
        with ir.InsertionPoint(before):
            scf.condition(test(*map(Word, before.arguments)).value, list(before.arguments))
        with ir.InsertionPoint(after):
            scf.yield_([x.value for x in body(*map(Word, after.arguments))])
        return tuple(map(Word, op.results))
