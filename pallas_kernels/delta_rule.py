"""The gated delta rule, in float32. For each head and row:

    M = exp(decay) * M;   M += k (beta * (v - M^T k))^T;   out = M^T q

The bracket is the row's *update*. It depends only on the rows before it, so a chunk's updates are
one triangular solve, and any first few of them can be folded into M later. A row with `decay` and
`beta` of 0 changes nothing.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import PRECISION

type Memory = Float[Array, "*B K V"]


class Inputs(NamedTuple):
    q: Float[Array, "*B T K"]
    k: Float[Array, "*B T K"]
    v: Float[Array, "*B T V"]
    beta: Float[Array, "*B T"]
    decay: Float[Array, "*B T"]  # A logarithm.


class Chunk(NamedTuple):
    """All that can be known of a chunk without M, and so for every chunk at once."""

    k: Float[Array, "*B T K"]
    decays: Float[Array, "*B T"]  # Summed from the chunk's start.
    readers: Float[Array, "*B 2*T K"]  # Times M: what the updates lose, and the outputs gain.
    updates: Float[Array, "*B T V"]  # Were M zero.
    attention: Float[Array, "*B T T"]  # From updates to outputs.


def one_row(memory: Memory, row: Inputs) -> tuple[Float[Array, "*B 1 V"], Memory]:
    """The recurrent step. It reads M once for both of its products."""
    q, k = (x.swapaxes(-1, -2) for x in row[:2])
    memory = memory * jnp.exp(row.decay)[..., None]
    of_q, of_k = ((memory * x).sum(-2, keepdims=True) for x in (q, k))
    update = row.beta[..., None] * (row.v - of_k)
    return of_q + (q * k).sum(-2, keepdims=True) * update, memory + k * update


def prepare(rows: Inputs, precision: Any) -> Chunk:
    q, k, v, beta, decay = rows
    size, causal = decay.shape[-1], jnp.tri(decay.shape[-1], dtype=bool)
    decays = jnp.where(causal, decay[..., None, :], 0).sum(-1)
    fading = jnp.exp(jnp.where(causal, decays[..., None] - decays[..., None, :], -jnp.inf))
    both = jnp.matmul(jnp.concatenate([k, q], -2), k.swapaxes(-1, -2), precision=precision)
    solve = _unit_inverse(beta[..., None] * both[..., :size, :] * fading) * beta[..., None, :]
    kept = jnp.exp(decays)[..., None]
    solved = jnp.matmul(solve, jnp.concatenate([k * kept, v], -1), precision=precision)
    lost, updates = jnp.split(solved, [k.shape[-1]], axis=-1)
    readers = jnp.concatenate([lost, q * kept], -2)
    return Chunk(k, decays, readers, updates, both[..., size:, :] * fading)


def _unit_inverse(a: Float[Array, "*B T T"]) -> Float[Array, "*B T T"]:
    """Of I plus what `a` has below its diagonal, by blocks that double.

    The series I - a + a^2 ... would be shorter, but it cancels badly when keys repeat.
    """
    row, column = jnp.indices(a.shape[-2:])
    inverse, width = jnp.eye(a.shape[-1]) - jnp.where((row == column + 1) & (row % 2 == 1), a, 0), 2
    while width < a.shape[-1]:
        corner = jnp.where((row // width == column // width + 1) & (row // width % 2 == 1), a, 0)
        step = jnp.matmul(corner, inverse, precision=PRECISION)
        inverse, width = inverse - jnp.matmul(inverse, step, precision=PRECISION), 2 * width
    return inverse


def read(
    memory: Memory, chunk: Chunk, precision: Any
) -> tuple[Float[Array, "*B T V"], Float[Array, "*B T V"]]:
    """A chunk's outputs and its updates, from the M before it."""
    lost, recalled = jnp.split(jnp.matmul(chunk.readers, memory, precision=precision), 2, axis=-2)
    updates = chunk.updates - lost
    return recalled + jnp.matmul(chunk.attention, updates, precision=precision), updates


def fold(
    memory: Memory,
    k: Float[Array, "*B T K"],
    decays: Float[Array, "*B T"],
    updates: Float[Array, "*B T V"],
    count: Int[Array, "*#B"] | int,
    precision: Any,
) -> Memory:
    """M after a chunk's first `count` rows."""
    rows, count = jnp.arange(decays.shape[-1]), jnp.asarray(count)[..., None]
    last = jnp.where(rows == count - 1, decays, 0).sum(-1, keepdims=True)
    faded = k * jnp.exp(jnp.where(rows < count, last - decays, -jnp.inf))[..., None]
    added = jnp.matmul(faded.swapaxes(-1, -2), updates, precision=precision)
    return memory * jnp.exp(last)[..., None] + added
