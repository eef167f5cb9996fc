"""What every back end of the delta rule takes and returns. States are float32."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import contract
from dsa_jax.pallas_kernels.common.pooled import Pooled

CHUNK_ROWS = 32  # A prefill solves for the updates of this many rows at a time.

# In place of an entry of the states, a span can start from one of these.
FRESH = -1  # Zeros.
CONTINUED = -2  # What the span just before it left.


class Inputs(NamedTuple):
    """A chunk of T rows."""

    q: Float[Array, "*B T K"]
    k: Float[Array, "*B T K"]
    v: Float[Array, "*B T V"]
    beta: Float[Array, "*B T"]
    decay: Float[Array, "*B T"]  # The logarithm of the gate.

    def with_repeated_keys(self) -> "Inputs":
        """Where `q` and `k` have fewer heads than `v`, gives each value head its own copy."""
        repeats = self.v.shape[1] // self.k.shape[1]
        return self._replace(q=self.q.repeat(repeats, axis=1), k=self.k.repeat(repeats, axis=1))


class Pending(NamedTuple):
    """Rows whose updates are known, but not yet folded into the state.

    They are the proposals of the last round, or `counts` decoded rows, and never both.
    """

    keys: Float[Array, "N G P K"]  # Adjacent value heads may share them.
    decays: Float[Array, "N H P"]  # The cumulative sum of `Inputs.decay`.
    updates: Float[Array, "N H P V"]
    counts: Int[Array, "N H"]  # All of an entry's heads have the same.


# The new rows' outputs, and all the states and pending rows.
type Verified = tuple[Float[Array, "S H T V"], Pooled, Pending]


@contract
class VerifyArgs:
    """The arguments of `verify`. `accepted` is in range."""

    states: Pooled
    pending: Pending  # By seat and head.
    seats: Int[Array, " S"]  # Past the last for padding, or `FRESH`. Neither stores anything.
    accepted: Int[Array, " S"]
    rows: Inputs  # By span and head. Adjacent value heads may share a head of `q` and `k`.
    exact: bool  # Otherwise, a matmul may round its operands to TF32.

    @property
    def sources(self) -> tuple[Int[Array, " S"], Int[Array, " S"]]:
        """Each span's seat, which for padding is `FRESH`, and how many pending rows it folds in."""
        is_real = (self.seats != FRESH) & (self.seats < len(self.states))
        folded = self.accepted + self.pending.counts[self.seats, 0]
        return jnp.where(is_real, self.seats, FRESH), jnp.where(is_real, folded, 0)


class Coupling(NamedTuple):
    """How a chunk's rows act on its later ones. Both matrices are lower triangular."""

    solver: Float[Array, "S H T T"]  # Maps `beta * (v - the old state's guess)` to the updates.
    attention: Float[Array, "S H T T"]  # Maps the updates to the outputs.


# The rows' outputs, and all the states.
type Advanced = tuple[Float[Array, "S H T V"], Pooled]


@contract
class SpanArgs:
    """The arguments of `prefill`, whose spans have `CHUNK_ROWS` rows, and of `decode`."""

    states: Pooled
    # By span and head. Adjacent value heads may share a head of `q` and `k`. For a prefill's
    # kernels, `q` and `k` are float16, and `v` is bfloat16.
    rows: Inputs
    reads: Int[Array, " S"]  # An entry, `FRESH` or `CONTINUED`.
    writes: Int[Array, " S"]  # An entry, or `entries` for none.
    exact: bool  # Otherwise, a matmul may round its operands. A prefill's kernels always do.
