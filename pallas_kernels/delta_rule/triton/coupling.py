"""Computes the two matrices by which the rows of a chunk act on each other, in Triton."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.triton import Grid, launch, next_power_of_2
from dsa_jax.pallas_kernels.delta_rule.contract import Coupling, Inputs


def couple(rows: Inputs, decays: Float[Array, "S H T"], card: Card) -> Coupling:
    (chunks, heads, size), (_, key_heads, _, key_dim) = decays.shape, rows.k.shape
    out_type = jax.ShapeDtypeStruct((*decays.shape, size), jnp.float16)
    matrices = launch(
        dsa_delta_coupling,
        Grid(card, chunks * heads, warps=2),
        [out_type, out_type],
        q=rows.q, k=rows.k, beta=rows.beta, decays=decays, HEADS_PER_KEY=heads // key_heads,
        T=size, LEVELS=size.bit_length() - 1, K=key_dim, PADDED_K=next_power_of_2(key_dim),
    )  # fmt: skip
    return Coupling._make(matrices)


@triton.jit
def dsa_delta_coupling(
    q: tl.tensor, k: tl.tensor, beta: tl.tensor, decays: tl.tensor, solver: tl.tensor,
    attention: tl.tensor,
    HEADS_PER_KEY: tl.constexpr, T: tl.constexpr, LEVELS: tl.constexpr, K: tl.constexpr,
    PADDED_K: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64)  # Counted over all chunks.
    row, column = tl.arange(0, T)[:, None], tl.arange(0, T)[None, :]
    channel = tl.arange(0, PADDED_K)[None, :]
    at_keys, first = (head // HEADS_PER_KEY * T + row) * K + channel, head * T
    key = tl.load(k + at_keys, channel < K, other=0)
    query = tl.load(q + at_keys, channel < K, other=0)
    between = tl.load(decays + first + row) - tl.load(decays + first + column)
    pair_decay = tl.where(row >= column, tl.exp(between), 0)
    at_pairs = (first + row) * T + column
    tl.store(attention + at_pairs, (tl.dot(query, tl.trans(key)) * pair_decay).to(tl.float16))

    # This inverts I + tril(a, -1) as the reference does, by merging blocks that double in size.
    a = tl.dot(key, tl.trans(key)) * pair_decay * tl.load(beta + first + row)
    inverse = tl.where(row == column, 1, 0) - _lower_left(a, row, column, 0)
    for level in tl.static_range(1, LEVELS):
        rounded = inverse.to(tl.float16)
        step = _lower_left(tl.dot(rounded, a.to(tl.float16)), row, column, level)
        inverse -= tl.dot(step.to(tl.float16), rounded)
    tl.store(solver + at_pairs, inverse.to(tl.float16))


@triton.jit
def _lower_left(x: tl.tensor, row: tl.tensor, column: tl.tensor, level: tl.constexpr) -> tl.tensor:
    """Of each diagonal block of `2 ** (level + 1)` rows, the lower left quarter."""
    return tl.where((row > column) & (((row ^ column) >> level) == 1), x, 0)
