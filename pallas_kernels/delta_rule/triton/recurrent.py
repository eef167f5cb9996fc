"""The delta rule's recurrence in Triton. A program keeps a few value channels of one state."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.triton import Grid, launch, next_power_of_2
from dsa_jax.pallas_kernels.delta_rule.contract import (
    FRESH,
    Advanced,
    SpanArgs,
    Verified,
    VerifyArgs,
)
from dsa_jax.pallas_kernels.delta_rule.reference import with_proposals
from dsa_jax.pallas_kernels.delta_rule.triton.state import as_arguments, state_at, updated

_CHANNELS = 32
_FRESH = tl.constexpr(FRESH)


def decode(args: SpanArgs, card: Card) -> Advanced:
    (spans, heads, _, value_dim), (_, key_heads, _, key_dim) = args.rows.v.shape, args.rows.k.shape
    states = as_arguments(args.states)
    out = launch(
        dsa_delta_decode,
        Grid(card, spans * heads * (value_dim // _CHANNELS)),
        jax.ShapeDtypeStruct(args.rows.v.shape, jnp.float32),
        **states, reads=args.reads, writes=args.writes, **args.rows._asdict(),
        entries=len(args.states), H=heads, G=key_heads, K=key_dim, V=value_dim,
        PADDED_K=next_power_of_2(key_dim), CHANNELS=_CHANNELS,
    )  # fmt: skip
    return out, updated(args.states, states)


@triton.jit
def dsa_delta_decode(
    bank: tl.tensor, other_bank: tl.tensor, places: tl.tensor,
    reads: tl.tensor, writes: tl.tensor, q: tl.tensor, k: tl.tensor,
    v: tl.tensor, beta: tl.tensor, decay: tl.tensor, entries: tl.tensor, out: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, K: tl.constexpr, V: tl.constexpr, PADDED_K: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) // (V // CHANNELS)).to(tl.int64)  # Counted over all spans.
    own = tl.program_id(0) % (V // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    channel = tl.arange(0, PADDED_K)[:, None]
    real, at_keys = channel < K, head // (H // G) * K + channel
    within = channel * V + own
    read, write = tl.load(reads + head // H).to(tl.int64), tl.load(writes + head // H).to(tl.int64)

    state = tl.zeros((PADDED_K, CHANNELS), tl.float32)
    if read != _FRESH:
        source = state_at(bank, other_bank, places, read * H + head % H, K, V)
        state = tl.load(source + within, real, other=0)
    state *= tl.exp(tl.load(decay + head))
    key = tl.load(k + at_keys, real, other=0)
    state += key * (tl.load(beta + head) * (tl.load(v + head * V + own) - tl.sum(state * key, 0)))
    tl.store(out + head * V + own, tl.sum(state * tl.load(q + at_keys, real, other=0), 0))
    if write < entries:
        target = state_at(bank, other_bank, places, write * H + head % H, K, V)
        tl.store(target + within, state, real)


def verify(args: VerifyArgs, card: Card) -> Verified:
    (spans, heads, rows, value_dim), key_dim = args.rows.v.shape, args.rows.k.shape[3]
    like_values = jax.ShapeDtypeStruct(args.rows.v.shape, jnp.float32)
    states, (seats, counts) = as_arguments(args.states), args.sources
    out, updates = launch(
        dsa_delta_rule,
        Grid(card, spans * heads * (value_dim // _CHANNELS)),
        [like_values, like_values],
        **states, keys=args.pending.keys, decays=args.pending.decays,
        pending=args.pending.updates, seats=seats, counts=counts,
        **args.rows._asdict(), H=heads, G=args.rows.k.shape[1], P=args.pending.decays.shape[2],
        T=rows, K=key_dim, V=value_dim, PADDED_K=next_power_of_2(key_dim), CHANNELS=_CHANNELS,
    )  # fmt: skip
    return out, updated(args.states, states), with_proposals(args, updates)


@triton.jit
def dsa_delta_rule(
    bank: tl.tensor, other_bank: tl.tensor, places: tl.tensor,
    keys: tl.tensor, decays: tl.tensor, pending: tl.tensor, seats: tl.tensor,
    counts: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor,
    decay: tl.tensor, out: tl.tensor, updates: tl.tensor,
    H: tl.constexpr, G: tl.constexpr, P: tl.constexpr, T: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, PADDED_K: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) // (V // CHANNELS)).to(tl.int64)  # Counted over all spans.
    own = tl.program_id(0) % (V // CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    channel = tl.arange(0, PADDED_K)[:, None]
    real = channel < K
    seat = tl.load(seats + head // H).to(tl.int64)
    stored_head, is_stored = seat * H + head % H, channel < tl.where(seat == _FRESH, 0, K)
    own_state = state_at(bank, other_bank, places, tl.maximum(stored_head, 0), K, V)
    own_state = own_state + channel * V + own
    count = tl.load(counts + head // H)

    total = tl.load(decays + stored_head * P + count - 1, count > 0, other=0)
    state = tl.load(own_state, is_stored, other=0) * tl.exp(total)
    for i in range(count):
        row, key_row = stored_head * P + i, stored_head // (H // G) * P + i
        update = tl.load(pending + row * V + own) * tl.exp(total - tl.load(decays + row))
        state += tl.load(keys + key_row * K + channel, real, other=0) * update

    for i in range(T):
        row, at_keys = head * T + i, (head // (H // G) * T + i) * K + channel
        key = tl.load(k + at_keys, real, other=0)
        state *= tl.exp(tl.load(decay + row))
        update = tl.load(beta + row) * (tl.load(v + row * V + own) - tl.sum(state * key, 0))
        state += key * update
        if i == 0:
            tl.store(own_state, state, is_stored)
        tl.store(updates + row * V + own, update)
        tl.store(out + row * V + own, tl.sum(state * tl.load(q + at_keys, real, other=0), 0))
