"""Turns prompts into checked requests. All that can be refused is refused here, before any work."""

import collections.abc
import random
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dsa_jax.common import checks
from dsa_jax.engine.request import Request
from dsa_jax.engine.sequence import Sequence
from dsa_jax.errors import PromptTooLongError, RefusalError
from dsa_jax.models.config import ModelConfig
from dsa_jax.runtime.limits import Limits
from dsa_jax.sampling.masks import Masks, RuleState
from dsa_jax.sampling.rules import RuleCompiler, Rules
from dsa_jax.sampling_params import SamplingParams
from dsa_jax.text.tokenizer import Tokenizer

type Prompt = str | collections.abc.Sequence[int] | np.ndarray | Mapping[str, Any]


class Processor:
    """Makes requests. It shares no state with the engine, so any thread can use it at any time.

    Attributes:
        reasoning_parser: If set, structured output starts after the model's reasoning.
        default_sampling: Keywords of `SamplingParams`, for what a request leaves unsaid.
    """

    def __init__(
        self,
        model: ModelConfig,
        limits: Limits,
        tokenizer: Tokenizer | None,
        *,
        seed: int | None = None,
        reasoning_parser: str | None = None,
        default_sampling: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.eos_ids = tokenizer, set(model.eos_ids)
        self.reasoning_parser = reasoning_parser
        self.default_sampling = dict(default_sampling or {})
        self._seeds = None if seed is None else random.Random(seed)
        self._vocab_size, self._limits = model.vocab_size, limits
        self.max_model_len = limits.max_model_len
        # Many checkpoints name the end of a turn only in their tokenizer's settings.
        if tokenizer is not None and tokenizer.eos_id is not None:
            self.eos_ids.add(tokenizer.eos_id)
        self._rule_compiler = RuleCompiler(tokenizer, model.vocab_size, self.eos_ids)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RefusalError(
                f"{purpose} needs a tokenizer.json, and this model has none: use token ids"
            )
        return self.tokenizer

    def encode_chat(
        self,
        messages: Any,
        template_kwargs: Mapping[str, Any] | None,
        tokenizer: Tokenizer | None = None,
    ) -> list[int]:
        """The prompt of one conversation. `tokenizer` is the model's with another template."""
        if not isinstance(template_kwargs, Mapping | None):
            raise RefusalError(f"chat_template_kwargs must be a dict, not {template_kwargs!r}")
        return (tokenizer or self.require_tokenizer("chat")).encode_chat(
            messages, template_kwargs or {}, max_model_len=self.max_model_len
        )

    def tokenized(self, prompt: Prompt) -> dict[str, Any]:
        """The same prompt, checked, as a dict with its `prompt_token_ids`."""
        text, prompt = _unwrap(prompt)
        return {"prompt": text, "prompt_token_ids": self._token_ids(prompt)}

    def make_request(self, prompt: Prompt, params: SamplingParams, clip: bool = False) -> Request:
        """The request has its own copy of `params`.

        One whose output could outgrow the whole cache is refused, or with `clip` ends sooner.
        """
        text, prompt = _unwrap(prompt)
        ids, limits, params = self._token_ids(prompt), self._limits, params.clone()
        max_len = min(len(ids) + (params.max_tokens or limits.max_model_len), limits.max_model_len)
        fitting = limits.num_pages * limits.page_size - limits.cached_positions(0)
        if clip:
            max_len = min(max_len, max(fitting, len(ids) + 1))
        if (pages := limits.pages_for(limits.cached_positions(max_len))) > limits.num_pages:
            message = (
                f"the prompt and its output can need {pages} pages, and "
                f"num_pages={limits.num_pages}: raise it, or lower max_tokens"
            )
            if len(ids) >= fitting:
                raise PromptTooLongError(message, len(ids), fitting)
            raise RefusalError(message)
        for token in params.stop_token_ids or ():
            checks.integer("each of stop_token_ids", token, 0, self._vocab_size - 1)
        for name in ("stop", "bad_words", "structured_outputs"):
            if getattr(params, name):
                self.require_tokenizer(name)
        rules = self._rules(params, ids)
        if params.seed is None and self._seeds is not None:
            params.seed = self._seeds.getrandbits(64)
        sequences = [
            Sequence(ids, params, max_len, index, self.eos_ids, self.tokenizer, rules)
            for index in range(params.n)
        ]
        return Request(text, ids, params, sequences, limits.sparse)

    def _rules(self, params: SamplingParams, prompt_ids: list[int]) -> Rules | None:
        rules = self._rule_compiler.compile(params, prompt_ids, self.reasoning_parser is not None)
        if rules and params.structured_outputs and (params.allowed_token_ids or params.bad_words):
            # Each allows some first token, but together they may allow none.
            trial = RuleState(rules)
            Masks.build({0: trial}, {}, size=1, rows=1, vocab_size=self._vocab_size)
            if trial.dead_end:
                raise RefusalError(trial.dead_end)
        return rules

    def _token_ids(self, prompt: Prompt) -> list[int]:
        max_model_len, vocab_size = self._limits.max_model_len, self._vocab_size
        ids: Any = prompt.tolist() if isinstance(prompt, np.ndarray | jax.Array) else prompt
        if isinstance(ids, str):
            tokenizer = self.require_tokenizer("a text prompt")
            ids = tokenizer.encode(ids, max_model_len=max_model_len) if ids else []
        if not isinstance(ids, list | tuple | range):
            raise RefusalError(f"a prompt must be text or token ids, not {type(prompt).__name__}")
        if not ids:
            raise RefusalError("the prompt is empty")
        if len(ids) >= max_model_len:
            raise PromptTooLongError(
                f"the prompt has {len(ids)} tokens, which leaves no room for output within "
                f"max_model_len={max_model_len}: shorten it, or raise max_model_len",
                len(ids),
                max_model_len,
            )
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocab_size:
            return list(ids)  # The usual case, which is quicker than the full check below.
        return [checks.integer("a token id", token, 0, vocab_size - 1) for token in ids]


def _unwrap(prompt: Prompt) -> tuple[str | None, Prompt]:
    """A prompt's text if it has any, and what to run. In vLLM's dicts, ids go before text."""
    if not isinstance(prompt, Mapping):
        return prompt if isinstance(prompt, str) else None, prompt
    given = [key for key, value in prompt.items() if value is not None]
    checks.known_names("key of a prompt", given, ("prompt", "prompt_token_ids"))
    text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
    if not given or not isinstance(text, str | None) or isinstance(ids, str):
        raise RefusalError("a prompt's dict needs text as 'prompt', or ids as 'prompt_token_ids'")
    return text, prompt["prompt"] if ids is None else ids
