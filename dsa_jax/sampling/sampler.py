"""Chooses tokens from logits, with every rule on logits applied in its order."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from dsa_jax.sampling import penalties
from dsa_jax.sampling.masks import Masks
from dsa_jax.sampling.settings import Settings
from dsa_jax.sampling.truncation import best_kept
from dsa_jax.sharding.vocabulary import NO_TOKEN


def sample(
    logits: Float[Array, "B V"],
    counts: Int[Array, "B V"] | None,
    positions: Int[Array, " B"],
    settings: Settings,
    search: bool,
) -> Int[Array, " B"]:
    """A token for each row, by the Gumbel-max trick, or `NO_TOKEN` if its logits are not finite.

    Without `counts`, it applies no penalties.
    """
    if counts is not None:
        logits = penalties.apply_penalties(logits, counts, settings)
    greedy, largest = settings.temperature == 0, logits.max(1, keepdims=True)
    scaled = (logits - largest) / jnp.where(greedy, 1, settings.temperature)[:, None]
    noise = jax.vmap(_noise, (0, 0, None))(settings.streams, positions, logits.shape[1])
    drawn = best_kept(scaled + noise, logits, jnp.exp(scaled), settings, search)
    tokens = jnp.where(greedy, logits.argmax(1), drawn).astype(jnp.int32)
    return jnp.where(jnp.isfinite(largest[:, 0]), tokens, NO_TOKEN)


def _noise(stream: UInt[Array, " 3"], position: Int[Array, ""], size: int) -> Float[Array, " V"]:
    """It depends on the request and the position alone: never on the batch, or on preemption."""
    key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, stream[2]), position)
    return jax.random.gumbel(key, (size,), jnp.float32)


def sample_rounds(
    logits: Float[Array, "B T V"],
    counts: Int[Array, "B V"] | None,
    positions: Int[Array, " B"],
    proposals: Int[Array, "B T-1"] | None,
    settings: Settings,
    masks: Masks | None,
    search: bool,
) -> Int[Array, "B T"]:
    """Samples each of a sequence's T rows as if the proposals before it had been generated.

    So a draft's round gives exactly the tokens of plain decoding.
    """
    sequences, rows, vocab_size = logits.shape
    if counts is not None and proposals is not None:
        later, earlier = np.tril_indices(rows, -1)
        proposed = jnp.arange(sequences)[:, None], later, proposals[:, earlier]
        counts = counts[:, None].repeat(rows, axis=1).at[proposed].add(penalties.GENERATED)
    masked = logits if masks is None else masks.apply(logits)
    masked, counts = jax.tree.map(lambda x: x.reshape(-1, vocab_size), (masked, counts))
    positions = (positions[:, None] + jnp.arange(rows)).ravel()
    settings = jax.tree.map(lambda x: x.repeat(rows, axis=0), settings)
    return sample(masked, counts, positions, settings, search).reshape(sequences, rows)
