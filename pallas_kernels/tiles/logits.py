"""Finds the blocks' mass in XLA, from a back end that gives each query's logits."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.softmax import online_softmax_mass
from dsa_jax.pallas_kernels.tiles.contract import BlockArgs, BlockMassArgs


def mass_from_logits(
    block_logits: Callable[[BlockArgs], Float[Array, "S G N B"]],
    args: BlockMassArgs,
    softmax_mass: Callable[..., Float[Array, "S T B"]] = online_softmax_mass,
) -> Float[Array, "S T B"]:
    """`block_logits` may return anything for a block of -1."""
    lists, kv_heads, _, _ = args.q.shape
    tiles, width = args.counts.shape[1], args.blocks.shape[1]
    scored = jnp.arange(width) < args.counts[..., None]
    needed = jnp.where(jnp.arange(width) < args.counts.max(1, keepdims=True), args.blocks, -1)
    logits = block_logits(dataclasses.replace(args, blocks=needed))
    logits = logits.reshape(lists, kv_heads, tiles, -1, width)
    logits = jnp.where(scored[:, None, :, None], logits.astype(jnp.float32), -jnp.inf)
    # If XLA fuses the sum with the store of a chunk, it takes twice as long.
    return lax.optimization_barrier(softmax_mass(logits, head_axes=(1, 3)))
