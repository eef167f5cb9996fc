"""`min_p`, `top_k` and `top_p`, without sorting the vocabulary. Tokens that tie stay together."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Num

from dsa_jax.pallas_kernels import top_k
from dsa_jax.pallas_kernels.selection import ordered_keys, threshold_key
from dsa_jax.sampling.settings import SHORTLIST, Settings


def kept_tokens(
    logits: Float[Array, "B V"], odds: Float[Array, "B V"], settings: Settings, search: bool
) -> Bool[Array, "B V"]:
    """The tokens that may be drawn. `odds` are probabilities relative to the likeliest token's.

    Without `search`, a cut that lies beyond the shortlist keeps every token.
    """
    keys = ordered_keys(logits)  # Integers that sort as the logits do.
    threshold: Callable[[Array, Array], Array] = functools.partial(threshold_key, keys)
    if not search:
        shortlist = top_k(logits, min(SHORTLIST, logits.shape[1]))
        threshold = functools.partial(_threshold_in_shortlist, keys, shortlist)

    kept = odds >= settings.min_p[:, None]
    kept &= keys >= threshold(jnp.int32(1), settings.top_k)[:, None]
    odds = jnp.where(kept, odds, 0)
    nucleus = threshold(odds, jnp.maximum(settings.top_p * odds.sum(1), 1e-30))
    return kept & (keys >= jnp.where(settings.top_p < 1, nucleus, 0)[:, None])


def _threshold_in_shortlist(
    keys: Int[Array, "B V"],
    shortlist: Int[Array, "B K"],
    weights: Num[Array, "#B #V"],
    needed: Num[Array, " B"],
) -> Int[Array, " B"]:
    """The highest key such that the tokens from it up weigh `needed`, or 0 if there is none."""
    weights = jnp.take_along_axis(jnp.broadcast_to(weights, keys.shape), shortlist, axis=1)
    keys = jnp.take_along_axis(keys, shortlist, axis=1)
    weight_from = jnp.where(keys[:, None] >= keys[..., None], weights[:, None], 0).sum(2)
    return jnp.where(weight_from >= needed[:, None], keys, 0).max(1)
