"""The gated delta rule in `jax.numpy`: a recurrent step for decoding, and a chunked form."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import PRECISION, pad_axis
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.delta_rule.contract import (
    CONTINUED,
    FRESH,
    Advanced,
    Inputs,
    Pending,
    SpanArgs,
    Verified,
    VerifyArgs,
)

type State = Float[Array, "*B K V"]  # The matrix M.


class Chunk(NamedTuple):
    """The part of a chunk's work that does not depend on the state, and so runs in parallel."""

    k: Float[Array, "*B T K"]
    decays: Float[Array, "*B T"]  # The cumulative sum of `Inputs.decay`.
    # Times the state, these give T rows to subtract from the updates and T to add to the outputs.
    readers: Float[Array, "*B 2*T K"]
    updates: Float[Array, "*B T V"]  # As they would be from a zero state.
    attention: Float[Array, "*B T T"]  # Maps the chunk's updates to its outputs.


def one_row(state: State, row: Inputs) -> tuple[Float[Array, "*B 1 V"], State]:
    """Computes one row's output and the next state. One read of the state serves q and k."""
    q, k = row.q.swapaxes(-1, -2), row.k.swapaxes(-1, -2)
    state = state * jnp.exp(row.decay)[..., None]
    q_state, k_state = ((state * x).sum(-2, keepdims=True) for x in (q, k))
    update = row.beta[..., None] * (row.v - k_state)
    return q_state + (q * k).sum(-2, keepdims=True) * update, state + k * update


def decode(args: SpanArgs) -> Advanced:
    before = jnp.where((args.reads == FRESH)[:, None, None, None], 0, args.states.read(args.reads))
    out, after = one_row(before, args.rows.with_repeated_keys())
    return out, args.states.write(args.writes, after)


def verify(args: VerifyArgs) -> Verified:
    out, updates, after = after_pending(args)
    return out, args.states.write(args.seats, after), with_proposals(args, updates)


def with_proposals(args: VerifyArgs, updates: Float[Array, "S H T V"]) -> Pending:
    """All the pending rows, where those of each span's seat start with its rows after the first."""
    keys, decay, updates = (x[:, :, 1:] for x in (args.rows.k, args.rows.decay, updates))
    counts = jnp.zeros(decay.shape[:2], jnp.int32)
    # These replace rows that `updates` needed. If they could come first, XLA would copy all seats'.
    later = lax.optimization_barrier(Pending(keys, cumulative(decay), updates, counts))
    # XLA would turn a scatter of one entry into three kernels.
    spans = max(len(args.seats), 2)
    seats = pad_axis(args.seats, 0, spans, FRESH)

    def store(stored: Array, own: Array) -> Array:
        place = stored.at[seats, *map(slice, own.shape[1:])]
        return place.set(pad_axis(own, 0, spans), mode="drop", wrap_negative_indices=False)

    return Pending._make(map(store, args.pending, later))


def after_pending(
    args: VerifyArgs,
) -> tuple[Float[Array, "S H T V"], Float[Array, "S H T V"], State]:
    """The rows' outputs and updates, and each span's state after its first row."""
    precision = PRECISION if args.exact else None
    seats, counts = args.sources
    keys, decays, updates, _ = (x[seats] for x in args.pending)
    before = jnp.where((seats == FRESH)[:, None, None, None], 0, args.states.read(seats))
    keys = keys.repeat(decays.shape[1] // keys.shape[1], 1)
    folded = fold(before, keys, decays, updates, counts[:, None], precision)
    chunk = prepare(args.rows.with_repeated_keys(), precision)
    out, updates = read(folded, chunk, precision)
    return out, updates, fold(folded, chunk.k, chunk.decays, updates, 1, precision)


def prefill(args: SpanArgs) -> Advanced:
    """Only the chunks' products with the state run one after another."""
    precision = PRECISION if args.exact else None

    chunks = prepare(args.rows.with_repeated_keys(), precision)

    def run_chunk(i: Int[Array, ""], carry: tuple[Array, Pooled, State]) -> tuple:
        values, states, state = carry
        chunk = Chunk._make(x[i] for x in chunks._replace(updates=values))
        source = args.reads[i]
        state = jnp.select([source == CONTINUED, source == FRESH], [state, 0], states.read(source))
        out, updates = read(state, chunk, precision)
        state = fold(state, chunk.k, chunk.decays, updates, out.shape[1], precision)
        return values.at[i].set(out), states.write(args.writes[i], state), state

    # The outputs overwrite the updates. XLA would allocate a new buffer for every layer at once.
    carry = chunks.updates, args.states, jnp.zeros(args.states.shape[-3:], jnp.float32)
    out, states, _ = lax.fori_loop(0, len(args.reads), run_chunk, carry)
    return out, states


def cumulative(decay: Float[Array, "*B T"]) -> Float[Array, "*B T"]:
    """The cumulative sum, in a form that XLA fuses."""
    return jnp.where(jnp.tri(decay.shape[-1], dtype=bool), decay[..., None, :], 0).sum(-1)


def prepare(rows: Inputs, precision: lax.PrecisionLike) -> Chunk:
    """Does the part of a chunk's work that needs no state, including the triangular solve."""
    q, k, v, beta, decay = rows
    size = decay.shape[-1]
    causal = jnp.tri(size, dtype=bool)
    decays = cumulative(decay)
    pair_decay = jnp.exp(jnp.where(causal, decays[..., None] - decays[..., None, :], -jnp.inf))
    products = jnp.matmul(jnp.concatenate([k, q], -2), k.swapaxes(-1, -2), precision=precision)
    kk, qk = products[..., :size, :], products[..., size:, :]
    solver = _invert_unit_lower(beta[..., None] * kk * pair_decay) * beta[..., None, :]
    state_decay = jnp.exp(decays)[..., None]
    solved = jnp.matmul(solver, jnp.concatenate([k * state_decay, v], -1), precision=precision)
    update_readers, updates = jnp.split(solved, [k.shape[-1]], axis=-1)
    readers = jnp.concatenate([update_readers, q * state_decay], -2)
    return Chunk(k, decays, readers, updates, qk * pair_decay)


def read(
    state: State, chunk: Chunk, precision: lax.PrecisionLike
) -> tuple[Float[Array, "*B T V"], Float[Array, "*B T V"]]:
    """Computes a chunk's outputs and its updates, given the state before it."""
    from_state = jnp.matmul(chunk.readers, state, precision=precision)
    corrections, outputs = jnp.split(from_state, 2, axis=-2)
    updates = chunk.updates - corrections
    return outputs + jnp.matmul(chunk.attention, updates, precision=precision), updates


def fold(
    state: State,
    k: Float[Array, "*B T K"],
    decays: Float[Array, "*B T"],
    updates: Float[Array, "*B T V"],
    count: Int[Array, "*#B"] | int,
    precision: lax.PrecisionLike,
) -> State:
    """Advances the state past a chunk's first `count` rows, given the updates from `read`."""
    rows = jnp.arange(decays.shape[-1])
    count = jnp.asarray(count)[..., None]
    total_decay = jnp.where(rows == count - 1, decays, 0).sum(-1, keepdims=True)
    # The other rows may be NaN that a seat's last holder left, which 0 would not cancel.
    decayed_k = k * jnp.exp(total_decay - decays)[..., None]
    decayed_k, updates = (jnp.where((rows < count)[..., None], x, 0) for x in (decayed_k, updates))
    added = jnp.matmul(decayed_k.swapaxes(-1, -2), updates, precision=precision)
    return state * jnp.exp(total_decay)[..., None] + added


def _invert_unit_lower(a: Float[Array, "*B T T"]) -> Float[Array, "*B T T"]:
    """Inverts `I + tril(a, -1)`, by merging diagonal submatrices that double in size.

    The series I - a + a^2 ... would be shorter, but it cancels badly when keys repeat.
    """
    size = a.shape[-1]
    row, column = jnp.indices((size, size))
    inverse = jnp.eye(size) - jnp.where((row == column + 1) & (row % 2 == 1), a, 0)
    width = 2
    while width < size:
        is_lower_left = (row // width == column // width + 1) & (row // width % 2 == 1)
        step = jnp.matmul(jnp.where(is_lower_left, a, 0), inverse, precision=PRECISION)
        inverse -= jnp.matmul(inverse, step, precision=PRECISION)
        width *= 2
    return inverse
