"""The bodies of /v1/chat/completions and /v1/completions, and the engine requests they make."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import pydantic
from pydantic import SkipValidation

from dsa_jax.common import checks
from dsa_jax.engine.processor import Processor, Prompt
from dsa_jax.engine.request import Request
from dsa_jax.errors import RefusalError
from dsa_jax.protocol.bodies import IGNORED_FIELDS, UNSUPPORTED_FIELDS, given_fields
from dsa_jax.protocol.response_format import ResponseFormat
from dsa_jax.protocol.tools import ToolUse
from dsa_jax.sampling_params import SamplingParams, StructuredOutputsParams

MAX_CHOICES = 128  # In one response: `n` times the number of prompts.

_LONGEST_NAME = 100  # Looking for the field that was meant takes memory for each character.


@dataclasses.dataclass(frozen=True)
class RequestDefaults:
    """Values for what a body leaves out. `sampling` holds keywords of `SamplingParams`."""

    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    chat_template_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)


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
    min_tokens: SkipValidation[int | None] = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    allowed_token_ids: SkipValidation[list[int] | None] = None
    bad_words: SkipValidation[list[str] | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    include_stop_str_in_output: SkipValidation[bool | None] = None
    skip_special_tokens: SkipValidation[bool | None] = None


class StreamOptions(pydantic.BaseModel, frozen=True, strict=True):
    include_usage: bool | None = None


class OpenAIRequest(SamplingFields, frozen=True):
    """What chat and completion requests have in common."""

    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    @abc.abstractmethod
    def wants_logprobs(self) -> bool:
        """Whether its choices have `logprobs`."""

    @property
    def may_have_form(self) -> bool:
        """Whether a grammar may have to be compiled for it."""
        return not self.model_fields_set.isdisjoint(
            ("response_format", "structured_outputs", "tools")
        )

    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> Self:
        """Reads a body's parsed JSON. A bad one is refused in a line that names the field."""
        fields = given_fields(body)
        if fields.get("stream") and body.get("stream_options") is not None:
            fields["stream_options"] = body["stream_options"]
        known = [*cls.model_fields, *IGNORED_FIELDS, *UNSUPPORTED_FIELDS]
        checks.known_names("field", (name[:_LONGEST_NAME] for name in fields), known)
        for name, harmless in UNSUPPORTED_FIELDS.items():
            if name in fields:
                raise RefusalError(
                    f"{name} is not supported: leave it out, or set it to {harmless[0]!r}"
                )
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as errors:
            raise checks.refusal_of(errors) from None

    def to_engine_requests(
        self, processor: Processor, defaults: RequestDefaults, clip: bool = False
    ) -> list[Request]:
        """An engine request for each prompt. Nothing is added to the engine.

        `clip` is as in `Processor.make_request`.
        """
        sampling = {**processor.default_sampling, **defaults.sampling}
        params = self.to_sampling_params(dataclasses.replace(defaults, sampling=sampling))
        prompts = self._prompts(processor, defaults)
        checks.integer("n times the number of prompts", params.n * len(prompts), 1, MAX_CHOICES)
        params.structured_outputs = self._output_form(processor, params.structured_outputs)
        return [processor.make_request(prompt, params, clip=clip) for prompt in prompts]

    @abc.abstractmethod
    def to_sampling_params(self, defaults: RequestDefaults) -> SamplingParams:
        """The body's own settings, and the defaults for the others."""

    @abc.abstractmethod
    def _prompts(self, processor: Processor, defaults: RequestDefaults) -> list[Prompt]:
        """The prompts as text or token ids. `Processor.make_request` checks them."""

    def _output_form(
        self, processor: Processor, answer: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        """The constraint on the whole output, given the one on an answer."""
        return answer

    def _sampling_keywords(self) -> dict[str, Any]:
        """The keywords of `SamplingParams` that both kinds of body set alike."""
        given = self._given(SamplingFields.model_fields)
        if (form := self.response_format) is None:
            return given
        if form.type != "text" and self.structured_outputs is not None:
            raise RefusalError("response_format and structured_outputs both give a form: set one")
        return {"structured_outputs": form.to_structured_outputs(), **given}

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        """Those of the named fields that the body sets."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class CompletionRequest(OpenAIRequest, frozen=True):
    """The body of /v1/completions."""

    prompt: SkipValidation[str | list[int] | list[str | list[int]]]
    logprobs: SkipValidation[int | None] = None
    echo: bool = False  # Puts the prompt before the text, and its logprobs before the others.

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None

    @property
    def only_echoes(self) -> bool:
        """Whether it scores its prompt, and wants no tokens."""
        return self.echo and self.max_tokens == 0

    def to_sampling_params(self, defaults: RequestDefaults) -> SamplingParams:
        given = self._sampling_keywords() | self._given(["logprobs"])
        if self.echo:
            given["prompt_logprobs"] = self.logprobs
        if self.only_echoes:
            given |= {"max_tokens": 1, "min_tokens": 0}  # The fewest that the engine generates.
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
    tools: list[dict[str, Any]] = pydantic.Field(default_factory=list)
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    parallel_tool_calls: bool = True

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    @functools.cached_property
    def tool_use(self) -> ToolUse:
        """The three fields on tools, checked."""
        return ToolUse.of(self.tools, self.tool_choice, self.parallel_tool_calls)

    def to_sampling_params(self, defaults: RequestDefaults) -> SamplingParams:
        given = self._sampling_keywords()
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
            **self._given(["add_generation_prompt", "continue_final_message"]),
        }
        if self.tools:
            template_kwargs["tools"] = self.tools
        self.tool_use.check_template(processor.require_tokenizer("chat"))
        return [processor.encode_chat(self.messages, template_kwargs)]

    def _output_form(
        self, processor: Processor, answer: StructuredOutputsParams | None
    ) -> StructuredOutputsParams | None:
        return self.tool_use.output_form(processor.require_tokenizer("chat"), answer)


REQUEST_TYPES: dict[str, type[OpenAIRequest]] = {
    "/v1/chat/completions": ChatCompletionRequest,
    "/v1/completions": CompletionRequest,
}
