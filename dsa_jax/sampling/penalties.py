"""Penalties for tokens that a sequence has met before.

Each sequence has one count for each token of the vocabulary. Its lowest bit says that the token is
in the prompt, and the bits above count the times that it was generated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsa_jax.sampling.settings import Settings

_IN_PROMPT, GENERATED = 1, 2


class History(NamedTuple):
    """Where to find what the sequence of each of B rows has met."""

    seats: Int[Array, " B"]
    proposed: Int[Array, "B T-1"]  # In a draft's round, the proposals up to the row. Padding is V.

    def counts(self, by_seat: Int[Array, "seats V"]) -> Int[Array, "B V"]:
        places = jnp.arange(len(self.seats))[:, None], self.proposed
        return by_seat[self.seats].at[places].add(GENERATED, mode="drop")


def count_tokens(
    token_ids: Sequence[int], prompt_len: int, vocab_size: int
) -> Int[np.ndarray, " V"]:
    ids = np.array(token_ids)
    counts = GENERATED * np.bincount(ids[prompt_len:], minlength=vocab_size)
    counts[ids[:prompt_len]] |= _IN_PROMPT
    return counts.astype(np.int32)


def apply_penalties(
    logits: Float[Array, "B V"], counts: Int[Array, "B V"], settings: Settings
) -> Float[Array, "B V"]:
    repetition, generated = settings.repetition_penalty[:, None], counts >> 1
    logits *= jnp.where(counts > 0, jnp.where(logits > 0, 1 / repetition, repetition), 1)
    logits -= settings.frequency_penalty[:, None] * generated
    return logits - settings.presence_penalty[:, None] * (generated > 0)
