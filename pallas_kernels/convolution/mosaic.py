"""DeltaNet's convolution and gates on Hopper, in one launch.

A warp takes one head of q, k or v through a span's rows, and keeps the latest in its registers. The
four heads of a CTA are all of one kind. A few more CTAs of each span compute its gates.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    drop_none,
    full,
    iota,
    launch,
    sigmoid,
)
from dsa_jax.pallas_kernels.common.mosaic.warps import WARPS, Warps
from dsa_jax.pallas_kernels.convolution.contract import L2_EPSILON, ConvolutionArgs, Convolved
from dsa_jax.pallas_kernels.delta_rule.contract import CONTINUED, FRESH, Inputs

_ROWS_IN_FLIGHT = 4

type _Index = Int[Array, ""] | int
type _Row = Float[Array, " 4*D"]  # One row of a CTA's four heads.


def convolve(args: ConvolutionArgs, card: Card) -> Convolved:
    spans, rows, width, reach = len(args.reads), args.span_rows, args.key_dim, args.reach
    key_heads, heads, pitch = args.key_heads, args.value_heads, args.projected.shape[1]
    all_heads, per_key = 2 * key_heads + heads, heads // key_heads
    ops, warps = Intrinsics(card.interpreted), Warps(width, card.interpreted)
    batch, key_parts = math.gcd(rows, _ROWS_IN_FLIGHT), cdiv(key_heads, WARPS)
    parts = 2 * key_parts + cdiv(heads, WARPS)
    gate_parts = cdiv(heads * rows, WGMMA_ROWS)
    by_entry = args.stored.reshape(len(args.stored), -1)
    # A decoding span writes only the entry that it reads. A prefill's may write another's.
    copies = by_entry[args.reads] if rows > 1 and args.accepted is None else None
    stored = jax.new_ref(by_entry)  # As a ref, it is updated in place.

    def filter_heads(span: _Index, part: _Index, refs: dict[str, Ref], out: Inputs) -> None:
        read, write, count = (refs[name][span] for name in ("reads", "writes", "counts"))
        kind = jnp.minimum(lax.div(part, key_parts), 2)  # q, k or v.
        unclipped = (part - kind * key_parts) * WARPS + warps.warp
        own_heads = jnp.where(kind == 2, heads, key_heads)
        exists, own = unclipped < own_heads, jnp.minimum(unclipped, own_heads - 1)
        head, sharing = kind * key_heads + own, jnp.where(kind == 2, per_key, 1)
        key_head = lax.div(own, sharing)
        member = kind + own - key_head * sharing
        stored_at = (key_head * (2 + per_key) + member) * width

        def load_narrow_row(row: _Index) -> _Row:
            at = jnp.maximum(span * rows + row, 0) * pitch + head * width
            return warps.load(refs["projected"], at)

        def load_row(row: _Index) -> _Row:
            return load_narrow_row(row).astype(jnp.float32)

        def load_earlier(i: int) -> _Row:
            entry = refs["copies"].at[span] if "copies" in refs else stored.at[read]
            row = i + (refs["accepted"][span] if "accepted" in refs else 0)
            x = warps.load(entry, row * all_heads * width + stored_at).astype(jnp.float32)
            return jnp.where(read == CONTINUED, load_row(i - reach), x) if "copies" in refs else x

        first_tap = ((refs["layer"][0] * all_heads + head) * width + warps.channel) * (reach + 1)
        taps = [ops.gather(refs["taps"], first_tap + i, warps.layout) for i in range(reach + 1)]
        # A span without an entry must not read one, which another span may be writing.
        zeros = [full(WARPS * width, 0, warps.layout)] * reach
        earlier = lax.cond(read == FRESH, lambda: zeros, lambda: [*map(load_earlier, range(reach))])

        def filter_rows(ref: Ref, length: float | None) -> None:
            """Scales each row to any given `length`. Rows are loaded a batch ahead of their use."""

            def load_batch(i: _Index) -> list[_Row]:
                first = jnp.minimum(i * batch, rows - batch)
                return [load_narrow_row(first + j) for j in range(batch)]

            def run_batch(i: _Index, carry: tuple[list[_Row], list[_Row]]) -> tuple:
                window = carry[0] + [x.astype(jnp.float32) for x in carry[1]]
                ahead = load_batch(i + 1)
                ops.end_basic_block()  # Or ptxas would put the loads last.
                for j in range(batch):
                    x = functools.reduce(jnp.add, map(jnp.multiply, taps, window[j:]))
                    x *= sigmoid(x)
                    if length is not None:
                        x *= lax.rsqrt(warps.sum(x * x) + L2_EPSILON) * length
                    at = ((span * own_heads + own) * rows + i * batch + j) * width
                    warps.store(ref, jnp.where(exists, at, -1), x)
                return window[batch:], ahead

            lax.fori_loop(0, rows // batch, run_batch, (earlier, load_batch(0)))

        for i, target in enumerate([(out.q, width**-0.5), (out.k, 1), (out.v, None)]):
            pl.when(kind == i)(functools.partial(filter_rows, *target))

        @pl.when((write >= 0) & (write < len(args.stored)))
        def _keep() -> None:
            def store(row: _Index, x: _Row) -> None:
                at = jnp.where(exists, row * all_heads * width + stored_at, -1)
                warps.store(stored.at[write], at, x)

            first = 1 if "accepted" in refs else count
            for i in range(reach):
                x = load_row(jnp.maximum(first + i - reach, 0))
                for j in range(i, reach):
                    x = jnp.where(first + i == j, earlier[j], x)
                store(i, x)
            if "accepted" in refs:
                pl.loop(1, rows)(lambda row: store(reach + row - 1, load_row(row)))

    def open_gates(span: _Index, part: _Index, refs: dict[str, Ref], out: Inputs) -> None:
        pair = part * WGMMA_ROWS + iota(WGMMA_ROWS, PER_ROW)
        head, row = jnp.minimum(lax.div(pair, rows), heads - 1), lax.rem(pair, rows)
        row_end = (span * rows + row + 1) * args.gates.shape[1]
        b, a = (
            ops.gather(refs["gates"], row_end - i * heads + head, PER_ROW).astype(jnp.float32)
            for i in (2, 1)
        )
        a_log, dt_bias = (
            ops.gather(refs["decay"], (2 * refs["layer"][0] + i) * heads + head, PER_ROW)
            for i in (0, 1)
        )
        is_real = row < refs["counts"][span]
        at = jnp.where(pair < heads * rows, span * heads * rows + pair, -1)
        ops.scatter(out.beta, at, jnp.where(is_real, sigmoid(b), 0))
        ops.scatter(out.decay, at, jnp.where(is_real, log_decay(a, a_log, dt_bias), 0))

    def body(refs: dict[str, Ref], *outputs: Ref) -> None:
        work, out = lax.axis_index("work"), Inputs(*outputs)
        span, part = lax.div(work, parts + gate_parts), lax.rem(work, parts + gate_parts)
        pl.when(part < parts)(lambda: filter_heads(span, part, refs, out))
        pl.when(part >= parts)(lambda: open_gates(span, part - parts, refs, out))

    keys, values = (spans, key_heads, rows, width), (spans, heads, rows, width)
    shapes = keys, keys, values, values[:3], values[:3]
    dtypes = [jnp.float16, jnp.float16, jnp.bfloat16] if args.rounded else [jnp.float32] * 3
    out_type = [
        jax.ShapeDtypeStruct((math.prod(shape),), dtype)
        for shape, dtype in zip(shapes, [*dtypes, jnp.float32, jnp.float32], strict=True)
    ]
    grid = {"work": spans * (parts + gate_parts)}
    kernel = launch(body, "dsa_delta_convolution", card, grid, out_type=out_type)
    names = "projected", "gates", "taps", "decay", "layer", "reads", "writes", "counts", "accepted"
    flat = {name: x.ravel() for name, x in drop_none({x: getattr(args, x) for x in names}).items()}
    outputs = kernel(flat | drop_none({"copies": copies}))
    inputs = Inputs._make(map(jnp.reshape, outputs, shapes))
    return Convolved(inputs, jax.freeze(stored).reshape(args.stored.shape))


def log_decay(
    a: Float[Array, " N"], a_log: Float[Array, " N"], dt_bias: Float[Array, " N"]
) -> Float[Array, " N"]:
    """`Inputs.decay`, inside a kernel."""
    return -jnp.exp(a_log) * _softplus(a + dt_bias)


def _softplus(x: Float[Array, " N"]) -> Float[Array, " N"]:
    small = jnp.exp(-jnp.abs(x))
    # A head that remembers for long has a tiny result, of which `log(1 + small)` would keep little.
    series = small * (1 - small * (1 / 2 - small * (1 / 3)))
    return jnp.maximum(x, 0) + jnp.where(small < 0.02, series, jnp.log(1 + small))
