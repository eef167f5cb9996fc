"""A batch's `SamplingParams` as arrays, so that no value of a setting needs a new program."""

import operator
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt

from dsa_jax.sampling_params import SamplingParams

SHORTLIST = 128  # The likeliest tokens, among which most cuts are found.
# Beyond them, `top_p` takes the first of these draws that lies in its nucleus. Each misses with a
# chance below `1 - top_p`, so from this `top_p` up, all miss less often than once in 10^9.
DRAWS, _LEAST_DRAWN_TOP_P = 18, 0.7
PACKED_WORDS = 10  # For each sequence: six floats, `top_k`, and the three of its stream.
_FLOATS = 6


class Stream(NamedTuple):
    """Which random numbers a sequence draws."""

    seed: int  # Below 2^64.
    completion: int  # Which of the request's `n` this is.


class Settings(NamedTuple):
    temperature: Float[Array, " B"]
    top_p: Float[Array, " B"]
    min_p: Float[Array, " B"]
    presence_penalty: Float[Array, " B"]
    frequency_penalty: Float[Array, " B"]
    repetition_penalty: Float[Array, " B"]
    top_k: Int[Array, " B"]  # From 1 to V.
    streams: UInt[Array, "B 3"]  # The seed's two halves, and the completion.

    @staticmethod
    def pack(
        sequences: Mapping[int, tuple[SamplingParams, Stream]], size: int, vocab_size: int
    ) -> UInt[np.ndarray, "B words"]:
        """One array for the device, from the sequences at these indices. The rest are greedy."""
        words = np.zeros((size, PACKED_WORDS), np.uint32)
        floats = words[:, :_FLOATS].view(np.float32)
        floats[:], words[:, _FLOATS] = _get_floats(_GREEDY), vocab_size
        for i, (params, stream) in sequences.items():
            top_k = params.top_k if 0 < params.top_k < vocab_size else vocab_size
            floats[i] = _get_floats(params)
            words[i, _FLOATS:] = top_k, *divmod(stream.seed, 2**32), stream.completion
        return words

    @staticmethod
    def unpack(words: UInt[Array, "B words"]) -> "Settings":
        floats = words[:, :_FLOATS].view(jnp.float32).T
        top_k, streams = words[:, _FLOATS].astype(jnp.int32), words[:, _FLOATS + 1 :]
        return Settings._make([*floats, top_k, streams])


_GREEDY = SamplingParams(temperature=0)
_get_floats = operator.attrgetter(*Settings._fields[:_FLOATS])


def has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    )


def needs_sampler(params: SamplingParams) -> bool:
    """False if the forward pass's own argmax is all that the request needs."""
    return params.temperature > 0 or has_penalties(params) or params.logprobs is not None


def needs_search(params: SamplingParams) -> bool:
    """Whether only a search of the whole vocabulary finds where `top_k` or `top_p` cuts."""
    beyond = params.top_k > SHORTLIST if params.top_k > 0 else params.top_p < _LEAST_DRAWN_TOP_P
    return beyond and params.temperature > 0
