"""The responses to chat and completion requests, made from the engine's results."""

import time
from collections.abc import Sequence
from typing import Literal

import pydantic

from dsa_jax.outputs import FinishReason, RequestOutput
from dsa_jax.protocol.logprobs import ChatLogprobs, CompletionLogprobs
from dsa_jax.protocol.requests import ChatCompletionRequest, CompletionRequest, OpenAIRequest
from dsa_jax.text.tokenizer import Tokenizer


class UsageInfo(pydantic.BaseModel):
    """Token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatMessage(pydantic.BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class ChatCompletionChoice(pydantic.BaseModel):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletionResponse(pydantic.BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[ChatCompletionChoice]
    usage: UsageInfo


class CompletionChoice(pydantic.BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason


class CompletionResponse(pydantic.BaseModel):
    id: str
    object: Literal["text_completion"] = "text_completion"
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: UsageInfo


def build_response(
    request: OpenAIRequest,
    results: Sequence[RequestOutput],
    tokenizer: Tokenizer | None,
    *,
    request_id: str,
    model: str,
) -> ChatCompletionResponse | CompletionResponse:
    """The response to `request`, from the results of its engine requests, none of which failed."""
    created, usage = int(time.time()), _usage(results)
    if isinstance(request, ChatCompletionRequest):
        assert tokenizer is not None  # Or the chat would have been refused.
        return ChatCompletionResponse(
            id=f"chatcmpl-{request_id}",
            created=created,
            model=model,
            choices=_chat_choices(request, results[0], tokenizer),
            usage=usage,
        )
    assert isinstance(request, CompletionRequest)
    return CompletionResponse(
        id=f"cmpl-{request_id}",
        created=created,
        model=model,
        choices=_completion_choices(request, results, tokenizer),
        usage=usage,
    )


def _chat_choices(
    request: ChatCompletionRequest, result: RequestOutput, tokenizer: Tokenizer
) -> list[ChatCompletionChoice]:
    choices = []
    for output in result.outputs:
        logprobs = None
        if request.logprobs:
            logprobs = ChatLogprobs.from_output(output, request.top_logprobs, tokenizer)
        choice = ChatCompletionChoice(
            index=output.index,
            message=ChatMessage(content=output.text),
            logprobs=logprobs,
            finish_reason=output.finish_reason,
        )
        choices.append(choice)
    return choices


def _completion_choices(
    request: CompletionRequest, results: Sequence[RequestOutput], tokenizer: Tokenizer | None
) -> list[CompletionChoice]:
    """The `n` choices of the first prompt, then those of the second, and so on."""
    choices: list[CompletionChoice] = []
    for result in results:
        for output in result.outputs:
            logprobs = None
            if request.logprobs is not None:
                logprobs = CompletionLogprobs.from_output(
                    output, result.prompt_token_ids, request.logprobs, tokenizer
                )
            choice = CompletionChoice(
                index=len(choices),
                text=output.text,
                logprobs=logprobs,
                finish_reason=output.finish_reason,
            )
            choices.append(choice)
    return choices


def _usage(results: Sequence[RequestOutput]) -> UsageInfo:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(output.token_ids) for result in results for output in result.outputs)
    return UsageInfo(
        prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
    )
