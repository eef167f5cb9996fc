"""The responses to chat and completion requests, whole and in chunks."""

from typing import Annotated, Literal

import pydantic

from dsa_jax.outputs import FinishReason
from dsa_jax.protocol.logprobs import ChatLogprobs, CompletionLogprobs

type ChatFinishReason = FinishReason | Literal["tool_calls"]

_OMIT_NONE = pydantic.Field(exclude_if=lambda value: value is None)


class UsageInfo(pydantic.BaseModel):
    """Token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class FunctionCall(pydantic.BaseModel):
    name: Annotated[str | None, _OMIT_NONE]
    arguments: str  # JSON text.


class ToolCall(pydantic.BaseModel):
    """A call, or in a chunk a part of one. Only its first part has `id`, `type` and a name."""

    index: Annotated[int | None, _OMIT_NONE] = None  # Only in a chunk.
    id: Annotated[str | None, _OMIT_NONE] = None
    type: Annotated[Literal["function"] | None, _OMIT_NONE] = None
    function: FunctionCall


class ChatMessage(pydantic.BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None  # None if there is nothing but calls.
    tool_calls: Annotated[list[ToolCall] | None, _OMIT_NONE] = None


class ReasoningMessage(ChatMessage):
    """A message under a reasoning parser. Clients know the reasoning by either of two names."""

    reasoning: str | None
    reasoning_content: str | None


class ChatDelta(pydantic.BaseModel):
    """What a chunk adds to a message."""

    role: Annotated[Literal["assistant"] | None, _OMIT_NONE] = None
    content: Annotated[str | None, _OMIT_NONE] = None
    reasoning: Annotated[str | None, _OMIT_NONE] = None
    reasoning_content: Annotated[str | None, _OMIT_NONE] = None
    tool_calls: Annotated[list[ToolCall] | None, _OMIT_NONE] = None


class ChatCompletionChoice(pydantic.BaseModel):
    index: int
    message: pydantic.SerializeAsAny[ChatMessage]
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None


class ChatChunkChoice(pydantic.BaseModel):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: ChatFinishReason | None = None


class CompletionChoice(pydantic.BaseModel):
    """A whole choice, or what a chunk adds to one."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Response(pydantic.BaseModel):
    """A whole response, or a chunk of a stream. `object` says which kind its choices are."""

    id: str
    object: Literal["chat.completion", "chat.completion.chunk", "text_completion"]
    created: int
    model: str
    choices: list[pydantic.SerializeAsAny[pydantic.BaseModel]]
    usage: UsageInfo | None = None
