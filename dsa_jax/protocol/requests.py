"""The bodies of /v1/chat/completions and /v1/completions, and the engine requests they make."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import pydantic
from pydantic import SkipValidation

from dsa_jax.common import checks
from dsa_jax.engine.processor import Processor, Prompt
from dsa_jax.engine.request import Request
from dsa_jax.errors import RefusalError
from dsa_jax.sampling_params import SamplingParams

MAX_CHOICES = 128  # In one response: `n` times the number of prompts.

# Fields that never change an answer, so any value is accepted.
_IGNORED_FIELDS = (
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "parallel_tool_calls",
    "stream_options",
)
# Features that are not implemented, with the values that do not ask for them.
_UNSUPPORTED_FIELDS: dict[str, list[Any]] = {
    "stream": [False],
    "echo": [False],
    "suffix": [""],
    "best_of": [1],
    "min_tokens": [0],
    "logit_bias": [{}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
}
_LONGEST_NAME = 100  # Looking for the field that was meant takes memory for each character.


@dataclasses.dataclass(frozen=True)
class RequestDefaults:
    """Values for what a body leaves out. `sampling` holds keywords of `SamplingParams`."""

    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)


def normalize_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """The body without the fields that ask for nothing, and with 12 in place of 12.0.

    A data frame writes null for a gap in a column, and then floats for that column's integers.
    Batch outputs store a digest of the result, so what is dropped here must stay dropped.
    """
    normalized = {}
    for name, value in body.items():
        is_default = value is None or value in _UNSUPPORTED_FIELDS.get(name, [])
        is_no_seed = name == "seed" and value == -1
        if is_default or is_no_seed or name in _IGNORED_FIELDS:
            continue
        is_whole = isinstance(value, float) and value.is_integer()
        normalized[name] = int(value) if is_whole else value
    return normalized


class SamplingFields(pydantic.BaseModel, frozen=True, strict=True, extra="forbid"):
    """The fields that a body hands to `SamplingParams` as they are. None is the default.

    `SamplingParams` checks them, so that a bad value gets one message from every front end.
    """

    n: SkipValidation[int | None] = None
    temperature: SkipValidation[float | None] = None
    top_p: SkipValidation[float | None] = None
    top_k: SkipValidation[int | None] = None
    min_p: SkipValidation[float | None] = None
    presence_penalty: SkipValidation[float | None] = None
    frequency_penalty: SkipValidation[float | None] = None
    repetition_penalty: SkipValidation[float | None] = None
    seed: SkipValidation[int | None] = None
    max_tokens: SkipValidation[int | None] = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: SkipValidation[bool | None] = None


class OpenAIRequest(SamplingFields, frozen=True):
    """What chat and completion requests have in common."""

    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> Self:
        """Reads a body's parsed JSON. A bad one is refused in a line that names the field."""
        fields = normalize_body(body)
        known = [*cls.model_fields, *_IGNORED_FIELDS, *_UNSUPPORTED_FIELDS]
        checks.known_names("field", (name[:_LONGEST_NAME] for name in fields), known)
        for name, harmless in _UNSUPPORTED_FIELDS.items():
            if name in fields:
                raise RefusalError(
                    f"{name} is not supported: leave it out, or set it to {harmless[0]!r}"
                )
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as errors:
            raise checks.refusal_of(errors) from None

    def to_engine_requests(self, processor: Processor, defaults: RequestDefaults) -> list[Request]:
        """An engine request for each prompt. Nothing is added to the engine."""
        params = self.to_sampling_params(defaults)
        prompts = self._prompts(processor, defaults)
        checks.integer("n times the number of prompts", params.n * len(prompts), 1, MAX_CHOICES)
        return [processor.make_request(prompt, params) for prompt in prompts]

    @abc.abstractmethod
    def to_sampling_params(self, defaults: RequestDefaults) -> SamplingParams:
        """The body's own settings, and the defaults for the others."""

    @abc.abstractmethod
    def _prompts(self, processor: Processor, defaults: RequestDefaults) -> list[Prompt]:
        """The prompts as text or token ids. `Processor.make_request` checks them."""

    def _given(self, *names: str) -> dict[str, Any]:
        """Those of the named fields that the body sets."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class CompletionRequest(OpenAIRequest, frozen=True):
    """The body of /v1/completions."""

    prompt: SkipValidation[str | list[int] | list[str | list[int]]]
    logprobs: SkipValidation[int | None] = None

    def to_sampling_params(self, defaults: RequestDefaults) -> SamplingParams:
        given = self._given(*SamplingFields.model_fields, "logprobs")
        return SamplingParams(**{**defaults.sampling, **given})

    def _prompts(self, processor: Processor, defaults: RequestDefaults) -> list[Prompt]:
        prompt: Any = self.prompt
        is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if is_several else [prompt]


class ChatCompletionRequest(OpenAIRequest, frozen=True):
    """The body of /v1/chat/completions. Without a limit, a reply may fill the context."""

    messages: SkipValidation[list[dict[str, Any]]]  # The tokenizer checks them.
    max_completion_tokens: SkipValidation[int | None] = None
    logprobs: bool = False
    top_logprobs: SkipValidation[int] = 0
    chat_template_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def to_sampling_params(self, defaults: RequestDefaults) -> SamplingParams:
        given = self._given(*SamplingFields.model_fields)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            given["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise RefusalError("top_logprobs needs logprobs to be true")
        settings: dict[str, Any] = {"max_tokens": None, **defaults.sampling, **given}
        return SamplingParams(**settings)

    def _prompts(self, processor: Processor, defaults: RequestDefaults) -> list[Prompt]:
        template_kwargs = {
            **defaults.chat_template_kwargs,
            **self.chat_template_kwargs,
            **self._given("add_generation_prompt", "continue_final_message"),
        }
        return [processor.encode_chat(self.messages, template_kwargs)]


REQUEST_TYPES: dict[str, type[OpenAIRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
}
