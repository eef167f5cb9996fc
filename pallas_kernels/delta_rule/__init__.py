"""The gated delta rule of DeltaNet layers, in float32.

For each head, a row updates the state matrix M and reads its output from it:

    M = exp(decay) * M;   M += k (beta * (v - M^T k))^T;   out = M^T q

The bracket is the row's *update*. It depends only on earlier rows, so a chunk's updates are one
triangular solve, and any prefix of them can be folded into M later. A row whose `decay` and `beta`
are 0 changes nothing.

A prefill's kernels multiply in float16. It has the precision of TF32, and unlike bfloat16 it keeps
the state within 1% when a chunk repeats one key. Its range is narrow, but the rule is linear in
each value channel. So for each chunk, a power of two brings a channel's state and its `beta * v` to
at most 448. With keys of unit length, every sum then stays far below 65,504.
"""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import pad_axis, round_up
from dsa_jax.pallas_kernels.common.dispatch import Implementation
from dsa_jax.pallas_kernels.common.pooled import Pooled
from dsa_jax.pallas_kernels.delta_rule.contract import (
    CHUNK_ROWS,
    CONTINUED,
    FRESH,
    Inputs,
    Pending,
    SpanArgs,
    VerifyArgs,
)

__all__ = [
    "CHUNK_ROWS",
    "CONTINUED",
    "FRESH",
    "Inputs",
    "Pending",
    "States",
    "decode",
    "prefill",
    "takes_pooled",
    "verify",
]

_KERNEL_CHANNELS = 128  # The kernels take keys and values of a multiple of this size.
# Of all the value heads that share a key. In Mosaic's round their CTAs are a cluster, of at most 8.
_MAX_CHANNELS_PER_KEY = 512

# Each function returns the states in the form in which it got them.
type States = Float[Array, "entries *one H K V"] | Pooled
type Advanced = tuple[Float[Array, "S H T V"], States]


def takes_pooled(key_dim: int, value_dim: int) -> bool:
    """Whether states of this size may be `Pooled`. Those cannot be padded for the kernels."""
    fits = key_dim % _KERNEL_CHANNELS == value_dim % _KERNEL_CHANNELS == 0
    return fits or dispatch.default_card() is None


def prefill(
    states: States,
    rows: Inputs,
    reads: Int[Array, " S"],
    writes: Int[Array, " S"],
    dtype: DTypeLike,
    implementation: Implementation | None = None,
) -> Advanced:
    """Runs S spans in order, each of `CHUNK_ROWS` rows, for a model of this dtype.

    A span starts from the entry of `states` that it `reads`, or is `FRESH` or `CONTINUED`. It
    leaves its state in the entry that it `writes`, unless that lies past the last. No span may read
    what an earlier one writes. It returns the rows' outputs, and the states.
    """
    backend = dispatch.choose_backend(implementation, dispatch.dtype_obstacle(dtype))
    if backend:
        q, k, v = rows.q.astype(jnp.float16), rows.k.astype(jnp.float16), rows.v.astype(dtype)
        rows = _pad_rows(rows._replace(q=q, k=k, v=v))
    reads = jnp.minimum(reads, len(states) - 1)
    args = SpanArgs(_as_pooled(states, rows), rows, reads, writes, dtype == jnp.float32)
    out, after = dispatch.run(__name__, "prefill", args, backend)
    return out[..., : states.shape[-1]], _like(states, after)


def decode(
    states: States,
    rows: Inputs,
    reads: Int[Array, " S"],
    writes: Int[Array, " S"],
    implementation: Implementation | None = None,
) -> Advanced:
    """As `prefill`, for spans of one row that are not `CONTINUED`. It is exact in any dtype."""
    backend = dispatch.choose_backend(implementation)
    rows, reads = _pad_rows(rows) if backend else rows, jnp.minimum(reads, len(states) - 1)
    args = SpanArgs(_as_pooled(states, rows), rows, reads, writes, exact=True)
    out, after = dispatch.run(__name__, "decode", args, backend)
    return out[..., : states.shape[-1]], _like(states, after)


def verify(
    states: States,
    pending: Pending,
    seats: Int[Array, " S"],
    accepted: Int[Array, " S"],
    rows: Inputs,
    exact: bool,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "S H T V"], States, Pending]:
    """Folds each seat's decoded rows or `accepted` proposals into its state, and then runs `rows`.

    It returns their outputs, the states with only the first of them, and the pending rows, which
    now start with the others. A span whose seat lies past the last is padding, and changes nothing.
    """
    (key_dim, value_dim), backend = states.shape[-2:], dispatch.choose_backend(implementation)
    channels = rows.v.shape[1] // rows.k.shape[1] * round_up(value_dim, _KERNEL_CHANNELS)
    if backend and backend.name == "mosaic" and channels > _MAX_CHANNELS_PER_KEY:
        obstacle = f"a key head has {channels} value channels, over {_MAX_CHANNELS_PER_KEY}"
        backend = dispatch.choose_backend(implementation, obstacle)
    if backend:
        rows = _pad_rows(rows)
        pending = pending._replace(keys=_pad(pending.keys), updates=_pad(pending.updates))
    accepted = jnp.clip(accepted, 0, pending.decays.shape[2])
    args = VerifyArgs(_as_pooled(states, rows), pending, seats, accepted, rows, exact)
    out, folded, later = dispatch.run(__name__, "verify", args, backend)
    later = later._replace(keys=later.keys[..., :key_dim], updates=later.updates[..., :value_dim])
    return out[..., :value_dim], _like(states, folded), later


def _as_pooled(states: States, rows: Inputs) -> Pooled:
    """With as many channels as the rows have."""
    matrix = rows.k.shape[3], rows.v.shape[3]
    if isinstance(states, Pooled):
        assert states.matrix == matrix
        return states
    for axis, size in enumerate(matrix, states.ndim - 2):
        states = pad_axis(states, axis, size)
    return Pooled.of(states)


def _like(given: States, states: Pooled) -> States:
    if isinstance(given, Pooled):
        return states
    return states.banks[0][..., : given.shape[-2], : given.shape[-1]]


def _pad_rows(rows: Inputs) -> Inputs:
    """Pads the keys and values to a size that the kernels take. Published models need none."""
    return rows._replace(q=_pad(rows.q), k=_pad(rows.k), v=_pad(rows.v))


def _pad(x: Float[Array, "..."]) -> Float[Array, "..."]:
    return pad_axis(x, 3, round_up(x.shape[3], _KERNEL_CHANNELS))
