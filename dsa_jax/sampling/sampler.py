"""From logits to tokens and logprobs. Every setting is an array, so none needs a new program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from dsa_jax.pallas_kernels import top_k
from dsa_jax.pallas_kernels.selection import ordered_keys, threshold_key
from dsa_jax.sampling_params import MAX_LOGPROBS, SamplingParams

SHORTLIST = 128


class Settings(NamedTuple):
    temperature: Float[Array, " B"]
    top_p: Float[Array, " B"]
    min_p: Float[Array, " B"]
    presence_penalty: Float[Array, " B"]
    frequency_penalty: Float[Array, " B"]
    repetition_penalty: Float[Array, " B"]
    top_k: Int[Array, " B"]  # From 1 to V.
    streams: UInt[Array, "B 3"]  # The seed's two halves, and which of the n completions this is.

    @staticmethod
    def unpack(words: UInt[Array, "B 10"]) -> "Settings":
        floats = words[:, :6].view(jnp.float32).T
        return Settings._make([*floats, words[:, 6].astype(jnp.int32), words[:, 7:]])


class Scored(NamedTuple):
    """A token, and then the likeliest tokens in no order."""

    ids: Int[Array, "B 1+K"]
    logprobs: Float[Array, "B 1+K"]
    rank: Int[Array, " B"]  # Of the first.


def needs_search(params: SamplingParams) -> bool:
    """Whether its cut can lie beyond the shortlist. A search takes 32 passes over the logits."""
    cut = params.top_k > SHORTLIST if params.top_k > 0 else params.top_p < 1
    return cut and params.temperature > 0


def sample(
    logits: Float[Array, "B V"],
    counts: Int[Array, "B V"],
    positions: Int[Array, " B"],
    settings: Settings,
    search: bool,
) -> Int[Array, " B"]:
    """`counts` is twice the times that a token was generated, plus one if it is in the prompt."""
    repetition, generated = settings.repetition_penalty[:, None], counts >> 1
    logits *= jnp.where(counts > 0, jnp.where(logits > 0, 1 / repetition, repetition), 1)
    logits -= settings.frequency_penalty[:, None] * generated
    logits -= settings.presence_penalty[:, None] * (generated > 0)

    greedy = settings.temperature == 0
    scaled = logits - logits.max(1, keepdims=True)
    scaled /= jnp.where(greedy, 1, settings.temperature)[:, None]
    keys, odds = ordered_keys(logits), jnp.exp(scaled)
    shortlist = None if search else top_k(logits, min(SHORTLIST, logits.shape[1]))

    def cut(weights: Array, needed: Array) -> Int[Array, "B 1"]:
        """The highest key from which up the weights reach `needed`, or 0."""
        if shortlist is None:
            return threshold_key(keys, weights, needed)[:, None]
        own, weights = (
            jnp.take_along_axis(jnp.broadcast_to(x, keys.shape), shortlist, axis=1)
            for x in (keys, weights)
        )
        reached = jnp.where(own[:, None] >= own[..., None], weights[:, None], 0).sum(2)
        return jnp.where(reached >= needed[:, None], own, 0).max(1, keepdims=True)

    kept = (odds >= settings.min_p[:, None]) & (keys >= cut(jnp.int32(1), settings.top_k))
    odds = jnp.where(kept, odds, 0)
    nucleus = cut(odds, jnp.maximum(settings.top_p * odds.sum(1), 1e-30))
    kept &= keys >= jnp.where(settings.top_p[:, None] < 1, nucleus, 0)

    def noise(stream: UInt[Array, " 3"], position: Int[Array, ""]) -> Float[Array, " V"]:
        # It depends on the request and the position alone: never on the batch, or on preemption.
        key = jax.random.wrap_key_data(stream[:2], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, stream[2]), position)
        return jax.random.gumbel(key, logits.shape[1:], jnp.float32)

    noisy = jnp.where(kept, scaled + jax.vmap(noise)(settings.streams, positions), -jnp.inf)
    return jnp.where(greedy[:, None], logits, noisy).argmax(1).astype(jnp.int32)


def score(logits: Float[Array, "B V"], tokens: Int[Array, " B"]) -> Scored:
    likeliest = top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    ids = jnp.concatenate([tokens[:, None], likeliest], axis=1)
    picked = jnp.take_along_axis(logits, ids, axis=1)
    rank = 1 + (logits > picked[:, :1]).sum(1)
    return Scored(ids, picked - jax.nn.logsumexp(logits, axis=1, keepdims=True), rank)


def sample_runs(
    logits: Float[Array, "B T V"],
    counts: Int[Array, "B V"],
    positions: Int[Array, " B"],
    proposals: Int[Array, "B T-1"] | None,
    settings: Settings,
    search: bool,
) -> Scored:
    """Samples each row of a run as plain decoding would, had it emitted the proposals before it."""
    runs, rows, vocab = logits.shape
    if proposals is not None:
        later, earlier = np.tril_indices(rows, -1)
        at = jnp.arange(runs)[:, None], later, proposals[:, earlier]
        counts = counts[:, None].repeat(rows, axis=1).at[at].add(2)
    logits, positions = logits.reshape(-1, vocab), positions[:, None] + jnp.arange(rows)
    settings = jax.tree.map(lambda x: x.repeat(rows, axis=0), settings)
    tokens = sample(logits, counts.reshape(-1, vocab), positions.ravel(), settings, search)
    scored = score(logits, tokens)
    return jax.tree.map(lambda x: x.reshape(runs, rows, *x.shape[1:]), scored)
