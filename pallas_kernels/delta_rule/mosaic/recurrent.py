"""The delta rule's recurrence on Hopper. A CTA takes 64 value channels of one span's head."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    iota,
    launch,
    per_column,
    per_row,
)
from dsa_jax.pallas_kernels.delta_rule.contract import (
    FRESH,
    Advanced,
    Pending,
    SpanArgs,
    Verified,
    VerifyArgs,
)
from dsa_jax.pallas_kernels.delta_rule.mosaic.state import (
    Share,
    State,
    Stored,
    exp_for_each_channel,
)


def decode(args: SpanArgs, card: Card) -> Advanced:
    (spans, heads, _, value_dim), (_, key_heads, _, key_dim) = args.rows.v.shape, args.rows.k.shape
    ops = Intrinsics(card.interpreted)
    states = Stored(args.states, ops)

    def body(refs: dict[str, Ref], out: Ref) -> None:
        span, share = lax.axis_index("span"), Share.from_grid()
        at, first = span * heads + share.head, share.part * WGMMA_ROWS
        read, write = refs["reads"][span], refs["writes"][span]
        channels = lax.div(at, heads // key_heads) * key_dim + iota(key_dim, PER_COLUMN)
        q, k = (ops.gather(refs[name], channels, PER_COLUMN) for name in ("q", "k"))
        v = ops.gather(refs["v"], at * value_dim + first + iota(WGMMA_ROWS, PER_ROW), PER_ROW)

        state = states.load(refs, read, share)
        k = per_column(k, state)
        state, _ = _run_row(state, k, v, refs["beta"][at], refs["decay"][at])
        out[span, share.head, 0, share.channels] = (state * per_column(q, state)).sum(axis=1)
        states.store(refs, write, share, state)

    kernel = launch(
        body,
        "dsa_delta_decode",
        card,
        {"span": spans, "head": heads, "part": value_dim // WGMMA_ROWS},
        out_type=jax.ShapeDtypeStruct(args.rows.v.shape, jnp.float32),
    )
    operands = {name: x.ravel() for name, x in args.rows._asdict().items()}
    out = kernel(operands | states.operands | {"reads": args.reads, "writes": args.writes})
    return out, states.updated()


def verify(args: VerifyArgs, card: Card) -> Verified:
    """The CTAs of a key head are a cluster, so that none replaces what another has yet to read."""
    (spans, heads, rows, value_dim), key_heads = args.rows.v.shape, args.rows.k.shape[1]
    ops, parts, per_key = Intrinsics(card.interpreted), value_dim // WGMMA_ROWS, heads // key_heads
    states = Stored(args.states, ops)
    # As refs, they are updated in place.
    pending = {name: jax.new_ref(x) for name, x in args.pending._asdict().items()}
    # These are staged in shared memory, so that no row of the recurrence waits for a load.
    by_seat, by_span = ("keys", "updates"), ("q", "k", "v")

    def body(refs: dict[str, Ref], out: Ref, staged: dict[str, Ref], have_read: Ref) -> None:
        work, member, refs = lax.axis_index("work"), lax.axis_index("member"), refs | pending
        span, key_head = lax.div(work, key_heads), lax.rem(work, key_heads)
        share = Share(key_head * per_key + lax.div(member, parts), lax.rem(member, parts))
        head, own, seat = share.head, share.channels, refs["seats"][span]
        is_real = (seat != FRESH) & (seat < len(args.states))
        read, seat = jnp.where(is_real, seat, FRESH), jnp.where(is_real, seat, 0)
        folded = lax.cond(
            is_real, lambda: refs["accepted"][span] + refs["counts"][seat, head], lambda: 0
        )
        state = states.load(refs, read, share)

        def stage(names: Iterable[str], entry: Int[Array, ""]) -> None:
            at = {name: head if name in ("updates", "v") else key_head for name in names}
            for name, values in {name: refs[name][entry, i] for name, i in at.items()}.items():
                staged[name][...] = values

        stage(by_span, span)
        pl.when(folded > 0)(lambda: stage(by_seat, seat))

        def key(name: str, row: Int[Array, ""]) -> State:
            values = plgpu.load(staged[name].at[row], layout=PER_COLUMN, optimized=False)
            return per_column(values, state)

        def value(name: str, row: Int[Array, ""]) -> Float[Array, " 64"]:
            return plgpu.load(staged[name].at[row, own], layout=PER_ROW, optimized=False)

        decays = refs["decays"].at[seat, head]
        total = lax.cond(folded > 0, lambda: decays[folded - 1], lambda: jnp.float32(0))

        def fold_row(row: Int[Array, ""], state: State) -> State:
            update = value("updates", row) * exp_for_each_channel(total - decays[row])
            return state + per_row(update, state) * key("keys", row)

        state = lax.fori_loop(
            0, folded, fold_row, state * per_row(exp_for_each_channel(total), state)
        )
        plgpu.barrier_arrive(have_read)

        def run_row(row: Int[Array, ""], state: State) -> tuple[State, Float[Array, " 64"]]:
            at, k, v = (span, head, row), key("k", row), value("v", row)
            state, update = _run_row(state, k, v, refs["beta"][at], refs["decay"][at])
            out[*at, own] = (state * key("q", row)).sum(axis=1)
            return state, update

        def run_proposal(row: Int[Array, ""], carry: tuple[State, Float[Array, ""]]) -> tuple:
            state, update = run_row(row, carry[0])
            decay = carry[1] + refs["decay"][span, head, row]

            @pl.when(is_real)
            def _() -> None:
                refs["updates"][seat, head, row - 1, own] = update

            @pl.when(is_real & (share.part == 0))
            def _() -> None:
                decays[row - 1] = decay

            return state, decay

        state, _ = run_row(jnp.int32(0), state)
        states.store(refs, read, share, state)
        plgpu.barrier_wait(have_read)

        @pl.when(is_real & (share.part == 0))
        def _clear_count() -> None:
            refs["counts"][seat, head] = 0

        if rows > 1:

            @pl.when(is_real & (member == per_key * parts - 1))
            def _() -> None:
                refs["keys"][seat, key_head, : rows - 1] = staged["k"][1:]

            lax.fori_loop(1, rows, run_proposal, (state, jnp.float32(0)))

    arrays = args.pending._asdict() | args.rows._asdict()
    staged = {x: plgpu.SMEM(arrays[x].shape[2:], jnp.float32) for x in (*by_seat, *by_span)}
    kernel = launch(
        body,
        "dsa_delta_rule",
        card,
        {"work": spans * key_heads},
        cluster=(per_key * parts,),
        cluster_names=("member",),
        out_type=jax.ShapeDtypeStruct(args.rows.v.shape, jnp.float32),
        scratch_types=[staged, plgpu.ClusterBarrier(collective_axes=("member",))],
    )
    operands = args.rows._asdict() | {"seats": args.seats, "accepted": args.accepted}
    out = kernel(operands | states.operands)
    return out, states.updated(), Pending._make(map(jax.freeze, pending.values()))


def _run_row(
    state: State, k: State, v: Float[Array, " 64"], beta: Float[Array, ""], decay: Float[Array, ""]
) -> tuple[State, Float[Array, " 64"]]:
    """The state after one row, and the row's update. Each row of `k` is the key."""
    state *= per_row(exp_for_each_channel(decay), state)
    update = beta * (v - (state * k).sum(axis=1))
    return state + per_row(update, state) * k, update
