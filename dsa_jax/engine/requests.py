"""Turns what users ask for into checked sequences, and finished sequences into results."""

import collections.abc
import dataclasses
import random
import secrets
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dsa_jax.common import checks
from dsa_jax.engine.sequence import Sequence
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.outputs import RequestMetrics, RequestOutput
from dsa_jax.runtime.limits import Limits
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.sharding import hosts

type Prompt = str | collections.abc.Sequence[int] | np.ndarray
type Params = SamplingParams | collections.abc.Sequence[SamplingParams] | None


@dataclasses.dataclass
class Requests:
    config: ModelConfig
    limits: Limits
    tokenizer: Tokenizer | None

    def need_tokenizer(self, what: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RefusalError(
                f"{what} needs a tokenizer.json, and this model has none: use token ids"
            )
        return self.tokenizer

    def encode_chat(self, messages: Any, variables: Mapping[str, Any] | None) -> list[int]:
        if not isinstance(variables, Mapping | None):
            raise RefusalError(f"chat_template_kwargs must be a dict, not {variables!r}")
        return self.need_tokenizer("chat").encode_chat(messages, variables or {})

    def _token_ids(self, prompt: Prompt) -> list[int]:
        ids: Any = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
        if isinstance(ids, str):
            ids = self.need_tokenizer("a text prompt").encode(ids) if ids else []
        if not isinstance(ids, list | tuple | range):
            raise RefusalError(f"a prompt must be text or token ids, not {type(prompt).__name__}")
        if not ids:
            raise RefusalError("the prompt is empty")
        vocab = self.config.vocab
        # The first test is only for speed: prompts can be long.
        return [
            i
            if type(i) is int and 0 <= i < vocab
            else checks.integer("a token id", i, 0, vocab - 1)
            for i in ids
        ]

    def sequences(self, prompt: Prompt, params: SamplingParams) -> list[Sequence]:
        ids, limits = self._token_ids(prompt), self.limits
        if len(ids) >= limits.max_model_len:
            raise RefusalError(
                f"the prompt has {len(ids)} tokens, which leaves no room for output within "
                f"max_model_len={limits.max_model_len}: shorten it, or raise max_model_len"
            )
        max_len = min(len(ids) + (params.max_tokens or limits.max_model_len), limits.max_model_len)
        if (pages := limits.pages_for(limits.reach(max_len))) > limits.num_pages:
            raise RefusalError(
                f"the prompt and its output can need {pages} pages, and "
                f"num_pages={limits.num_pages}: raise it, or lower max_tokens"
            )
        for token in params.stop_token_ids or ():
            checks.integer("each of stop_token_ids", token, 0, self.config.vocab - 1)
        if params.stop:
            self.need_tokenizer("stop")
        eos_ids = self.config.eos_ids
        return [Sequence(ids, params, i, max_len, eos_ids, self.tokenizer) for i in range(params.n)]


def agree(sequences: list[Sequence]) -> list[Sequence]:
    """Several processes must have the same requests, and draw the same tokens for them."""
    if hosts.joined():
        requests = repr([(s.token_ids, s.params) for s in sequences])
        hosts.require_same("prompts or sampling_params", requests.encode())
        seeds = random.Random(hosts.from_all(secrets.randbits(64))[0])
        for sequence in sequences:
            if sequence.params.seed is None:
                sequence.seed = seeds.getrandbits(64)
    return sequences


def one_each(params: Params, count: int) -> list[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, list | tuple) or not all(
        isinstance(p, SamplingParams) for p in params
    ):
        raise RefusalError(
            f"sampling_params must be a SamplingParams or a list of them, not {params!r}"
        )
    if len(params) != count:
        raise RefusalError(f"there are {len(params)} sampling_params for {count} prompts")
    return list(params)


def request_output(prompt: Prompt, sequences: list[Sequence]) -> RequestOutput:
    first = sequences[0]
    return RequestOutput(
        prompt=prompt if isinstance(prompt, str) else None,
        prompt_token_ids=first.token_ids[: first.prompt_len],
        prompt_logprobs=None if first.params.prompt_logprobs is None else first.prompt_logprobs,
        outputs=[sequence.output() for sequence in sequences],
        num_cached_tokens=first.reused_len or 0,
        metrics=RequestMetrics([count for s in sequences for count in s.accepted]),
    )
