"""DeltaNet's decoding step on Hopper, in one launch.

A CTA takes one value head of one sequence, and a thread one channel. The head's matrix comes into
shared memory while the convolution runs. Pending rows are not folded into it to be read: each adds
its update, times its key's product with the query or the new key. Only a round's proposals are, in
the rare step that follows one.

The heads that share a key form a cluster, so that none overwrites what another has yet to read.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import Ref, drop_none, full, iota, launch, sigmoid
from dsa_jax.pallas_kernels.convolution.contract import L2_EPSILON
from dsa_jax.pallas_kernels.convolution.mosaic import log_decay
from dsa_jax.pallas_kernels.delta_rule.contract import Pending
from dsa_jax.pallas_kernels.delta_rule.mosaic.state import Stored
from dsa_jax.pallas_kernels.delta_step.contract import HEAD_DIM, PADDING, StepArgs, Stepped
from dsa_jax.pallas_kernels.norms.mosaic import norm_and_gate

_BY_THREAD = plgpu.Layout.WG_STRIDED((HEAD_DIM,), vec_size=1)
_UNROLLED_ROWS = 16

type _Scalar = Int[Array, ""]
type _Vector = Float[Array, " 128"]
type _Stored = tuple[list[Ref], _Scalar]  # See `Stored.matrix`.


class _Waiting(NamedTuple):
    """One head of `Pending`, of whose rows the first are `filled`."""

    filled: _Scalar
    keys: list[_Vector]
    decays: list[Float[Array, ""]]
    updates: list[_Vector]

    def after(self, decay: _Vector) -> tuple[_Vector, list[_Vector], list[_Vector]]:
        """After one more row: the matrix's decay, and the keys and decayed updates or zeros."""
        decay += sum(jnp.where(self.filled == i, x, 0) for i, x in enumerate(self.decays, 1))
        updates = [
            x * jnp.exp(decay - own) for x, own in zip(self.updates, self.decays, strict=True)
        ]
        keys, updates = (
            [jnp.where(i < self.filled, x, 0) for i, x in enumerate(rows)]
            for rows in (self.keys, updates)
        )
        return decay, keys, updates


def step(args: StepArgs, card: Card) -> Stepped:
    spans, heads, per_key = len(args.seats), args.heads, args.heads_per_key
    ops = Intrinsics(card.interpreted)
    memory = Stored(args.memory, ops)
    arrays = args.pending._asdict() | {"conv_inputs": args.conv_inputs}
    # As refs, they are updated in place.
    state = {name: jax.new_ref(x.reshape(len(x), -1)) for name, x in arrays.items()}

    def body(refs: dict[str, Ref], out: Ref, matrix: Ref, keys: Ref, *have_read: Ref) -> None:
        work, member = lax.axis_index("work"), lax.axis_index("member")
        span, key_head = lax.div(work, heads // per_key), lax.rem(work, heads // per_key)
        seat, position = refs["seats"][span], refs["positions"][span]
        scalars = {name: refs[name][0] for name in ("layer", "norm_layer", "cache_layer")}
        scalars["accepted"] = refs["accepted"][span] if "accepted" in refs else 0
        ops.end_basic_block()  # Or those loads would start only once the seat is known.
        entry = seat * args.cache_layers + scalars["cache_layer"]
        own = out.at[span, pl.ds((key_head * per_key + member) * HEAD_DIM, HEAD_DIM)]

        @pl.when(seat == PADDING)
        def _() -> None:
            own[...] = full(HEAD_DIM, 0, _BY_THREAD).astype(own.dtype)

        @pl.when(seat != PADDING)
        def _() -> None:
            entries = {name: ref.at[entry] for name, ref in state.items()}
            head = _Head(args, ops, refs | entries | scalars, span, key_head, member, position == 0)
            head.run(own, memory.matrix(refs, entry, head.number), matrix, keys, *have_read)

    have_read = [plgpu.ClusterBarrier(collective_axes=("member",))] if per_key > 1 else []
    kernel = launch(
        body,
        "dsa_delta_step",
        card,
        {"work": spans * heads // per_key},
        cluster=(per_key,),
        cluster_names=("member",),
        out_type=jax.ShapeDtypeStruct((spans, heads * HEAD_DIM), args.projected.dtype),
        scratch_types=[
            plgpu.SMEM((HEAD_DIM, HEAD_DIM), jnp.float32),
            plgpu.SMEM((2 + args.most_waiting, HEAD_DIM), jnp.float32),
            *have_read,
        ],
    )
    names = "projected", "gates", "decay", "layer", "seats", "positions", "cache_layer"
    operands = {name: getattr(args, name) for name in names} | {"taps": args.taps.ravel()}
    operands |= {"gains": args.norm.weights, "norm_layer": args.norm.layer}
    out = kernel(operands | memory.operands | drop_none({"accepted": args.accepted}))
    new = {name: jax.freeze(ref).reshape(arrays[name].shape) for name, ref in state.items()}
    pending = Pending._make(new[name] for name in Pending._fields)
    return Stepped(out, memory.updated(), new["conv_inputs"], pending)


@dataclasses.dataclass(frozen=True)
class _Head:
    """One CTA's work. `refs` has the operands, with its own scalars and entry of each state."""

    args: StepArgs
    ops: Intrinsics
    refs: dict[str, Ref]
    span: _Scalar
    key_head: _Scalar
    member: _Scalar
    is_fresh: Bool[Array, ""]

    @property
    def number(self) -> _Scalar:
        return self.key_head * self.args.heads_per_key + self.member

    @property
    def _in_order(self) -> tuple[_Scalar, _Scalar, _Scalar]:
        """Where its q, k and v lie among the projection's heads."""
        key_heads = self.args.conv_inputs.shape[2]
        return self.key_head, key_heads + self.key_head, 2 * key_heads + self.number

    @property
    def _by_key_head(self) -> tuple[_Scalar, _Scalar, _Scalar]:
        """The same in a row of `conv_inputs`."""
        first = self.key_head * (2 + self.args.heads_per_key)
        return first, first + 1, first + 2 + self.member

    def run(self, out: Ref, stored: _Stored, matrix: Ref, keys: Ref, *have_read: Ref) -> None:
        """`keys` is room for the query, the new key and the pending keys."""
        args, refs, ops = self.args, self.refs, self.ops
        dot = functools.partial(ops.dot, layout=_BY_THREAD)
        # All loads come first, so that they are in flight together.
        windows = list(map(self._load_window, self._in_order, self._by_key_head))
        taps, waiting = list(map(self._load_taps, self._in_order)), self._load_waiting()
        b, a, a_log, dt_bias = self._load_gates()
        gate = _load(refs["projected"].at[self.span], self._in_order[2] + args.heads)
        gains = _load(refs["gains"].at[refs["norm_layer"]], 0)
        ops.async_copy_among(*stored, matrix, zeros=self.is_fresh)
        ops.commit_group()
        ops.end_basic_block()

        zeros = full(HEAD_DIM, 0, _BY_THREAD)
        windows = [
            [*(jnp.where(self.is_fresh, 0, x) for x in own[:-1]), own[-1]] for own in windows
        ]
        q, k, v = map(_convolve, taps, windows)
        q, k = (x * lax.rsqrt(dot(x, x) + L2_EPSILON) for x in (q, k))
        q *= HEAD_DIM**-0.5
        b, a, a_log, dt_bias = (x.astype(jnp.float32) + zeros for x in (b, a, a_log, dt_bias))
        decay, old_keys, old_updates = waiting.after(log_decay(a, a_log, dt_bias))
        pairs = list(zip(old_keys, old_updates, strict=True))
        recalled, predicted = (sum(u * dot(key, x) for key, u in pairs) for x in (q, k))
        overlap, kept = dot(q, k), jnp.exp(decay)
        for i, x in enumerate([q, k, *old_keys]):
            keys[i] = x
        if args.accepted is not None:
            pl.when(refs["accepted"] > 0)(lambda: self._fold_proposals(matrix))
        for barrier in have_read:
            plgpu.barrier_arrive(barrier)

        def add_row(row: _Scalar, sums: tuple[_Vector, _Vector]) -> tuple[_Vector, _Vector]:
            values = _load(matrix.at[row], 0)
            return sums[0] + values * keys[0, row], sums[1] + values * keys[1, row]

        ops.wait_group(0)
        by_q, by_k = lax.fori_loop(0, HEAD_DIM, add_row, (zeros, zeros), unroll=self._unroll)
        update = sigmoid(b) * (v - (predicted + kept * by_k))
        x = recalled + kept * by_q + overlap * update
        gated = norm_and_gate(
            x, dot(x, x), gains, gate.astype(jnp.float32), args.norm, args.activation
        )
        out[...] = gated.astype(out.dtype)

        for barrier in have_read:
            plgpu.barrier_wait(barrier)
        waits = (waiting.filled < args.most_waiting) & ~self.is_fresh & (refs["accepted"] == 0)
        refs["counts"][self.number] = jnp.where(waits, waiting.filled + 1, 0)
        self._store_windows(windows)
        pl.when(waits)(lambda: self._store_waiting(waiting.filled, k, decay, update))
        pl.when(~waits)(lambda: self._write(stored, matrix, kept, keys, [update, *old_updates]))

    @property
    def _unroll(self) -> int:
        return 1 if self.ops.interpreted else _UNROLLED_ROWS

    def _stored_row(self, row: _Scalar | int) -> _Scalar | int:
        """Where a row of `conv_inputs` starts, in heads."""
        return row * (self.args.taps.shape[1] // HEAD_DIM)

    def _load_window(self, in_order: _Scalar, by_key_head: _Scalar) -> list[_Vector]:
        """A head's earlier inputs, and then the new one."""
        rows = (self.refs["accepted"] + i for i in range(self.args.taps.shape[2] - 1))
        stored = (_load(self.refs["conv_inputs"], self._stored_row(i) + by_key_head) for i in rows)
        return [*stored, _load(self.refs["projected"].at[self.span], in_order)]

    def _load_taps(self, in_order: _Scalar) -> list[_Vector]:
        _, channels, width = self.args.taps.shape
        channel = self.refs["layer"] * channels + in_order * HEAD_DIM + iota(HEAD_DIM, _BY_THREAD)
        return [
            self.ops.gather(self.refs["taps"], channel * width + i, _BY_THREAD)
            for i in range(width)
        ]

    def _load_gates(self) -> list[Float[Array, ""]]:
        """b, a, `A_log` and `dt_bias`."""
        refs, heads = self.refs, self.args.heads
        first = self.args.gates.shape[1] - 2 * heads + self.number
        gates = [refs["gates"][self.span, first + i] for i in (0, heads)]
        return gates + [refs["decay"][refs["layer"], self.number + i] for i in (0, heads)]

    def _pending_row(self, row: _Scalar | int) -> tuple[_Scalar, _Scalar]:
        """Where it lies among the entry's keys, and among its decays and updates."""
        rows = self.args.pending.decays.shape[2]
        return self.key_head * rows + row, self.number * rows + row

    def _load_waiting(self) -> _Waiting:
        """All rows are loaded, so that no load waits for the count."""
        refs, rows = self.refs, list(map(self._pending_row, range(self.args.most_waiting)))
        return _Waiting(
            jnp.where(self.is_fresh, 0, refs["counts"][self.number]),
            [_load(refs["keys"], key) for key, _ in rows],
            [refs["decays"][own] for _, own in rows],
            [_load(refs["updates"], own) for _, own in rows],
        )

    def _fold_proposals(self, matrix: Ref) -> None:
        """Advances the matrix in shared memory past those that were accepted."""
        refs = self.refs

        def fold(proposal: _Scalar, earlier_decay: Float[Array, ""]) -> Float[Array, ""]:
            key, own = self._pending_row(proposal)
            update, decay = _load(refs["updates"], own), refs["decays"][own]
            kept = jnp.exp(full(HEAD_DIM, 0, _BY_THREAD) + (decay - earlier_decay))

            @pl.loop(0, HEAD_DIM)
            def _(row: _Scalar) -> None:
                added = update * refs["keys"][key * HEAD_DIM + row]
                matrix[row] = _load(matrix.at[row], 0) * kept + added

            return decay

        self.ops.wait_group(0)
        lax.fori_loop(0, refs["accepted"], fold, jnp.float32(0))

    def _store_windows(self, windows: list[list[_Vector]]) -> None:
        """The cluster's first CTA stores those of q and k."""

        def store(*which: int) -> None:
            for part in which:
                for i, x in enumerate(windows[part][1:]):
                    _store(
                        self.refs["conv_inputs"], self._stored_row(i) + self._by_key_head[part], x
                    )

        store(2)
        pl.when(self.member == 0)(lambda: store(0, 1))

    def _store_waiting(self, row: _Scalar, key: _Vector, decay: _Vector, update: _Vector) -> None:
        refs, (among_keys, own) = self.refs, self._pending_row(row)
        pl.when(self.member == 0)(lambda: _store(refs["keys"], among_keys, key))
        refs["decays"][own] = decay.max()  # Every thread has the same.
        _store(refs["updates"], own, update)

    def _write(
        self, stored: _Stored, matrix: Ref, kept: _Vector, keys: Ref, updates: list[_Vector]
    ) -> None:
        """Stores the matrix with these updates, whose keys follow the query in `keys`."""
        banks, bank = stored

        def write_row(row: _Scalar, _: None) -> None:
            values = _load(matrix.at[row], 0) * kept
            for i, update in enumerate(updates, 1):
                values += update * keys[i, row]
            self.ops.store_among([x.at[pl.ds(row, 1)] for x in banks], bank, values, _BY_THREAD)

        lax.fori_loop(0, HEAD_DIM, write_row, None, unroll=self._unroll)


def _convolve(taps: list[_Vector], window: list[_Vector]) -> _Vector:
    x = functools.reduce(
        jnp.add, (tap * y.astype(tap.dtype) for tap, y in zip(taps, window, strict=True))
    )
    return x * sigmoid(x)


def _load(ref: Ref, head: _Scalar | int) -> _Vector:
    own = ref.at[pl.ds(head * HEAD_DIM, HEAD_DIM)]
    return plgpu.load(own, layout=_BY_THREAD, optimized=False)


def _store(ref: Ref, head: _Scalar, values: _Vector) -> None:
    ref[pl.ds(head * HEAD_DIM, HEAD_DIM)] = values
