"""Makes the reply to a request from the engine's results: one response, or a stream of chunks."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from dsa_jax.engine.processor import Processor
from dsa_jax.outputs import RequestOutput
from dsa_jax.protocol.choices import ChatChoiceBuilder, CompletionChoiceBuilder
from dsa_jax.protocol.requests import ChatCompletionRequest, CompletionRequest, OpenAIRequest
from dsa_jax.protocol.responses import Response, UsageInfo
from dsa_jax.sampling_params import SamplingParams


class Reply:
    """The reply to one request. Call `response` once, or `chunks` as often as the results grow.

    Results come in the order of the request's prompts, and none of them may have failed.

    Args:
        processor: The one that made the engine's requests.
        params: As those requests have them, with the defaults filled in.
    """

    def __init__(
        self,
        request: OpenAIRequest,
        processor: Processor,
        params: SamplingParams,
        *,
        request_id: str,
        model: str,
    ) -> None:
        self._request, self._tokenizer, self._model = request, processor.tokenizer, model
        self._splits_reasoning = processor.reasoning_parser is not None
        self._shows_special = not params.skip_special_tokens
        self._is_chat = isinstance(request, ChatCompletionRequest)
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{request_id}"
        self._created = int(time.time())
        self._builders: dict[int, ChatChoiceBuilder | CompletionChoiceBuilder] = {}

    def response(self, results: Sequence[RequestOutput]) -> Response:
        """The whole response, from finished results."""
        results = list(map(self._as_asked, results))
        choices = [
            self._builder(result, i, output.index).whole(output)
            for i, result in enumerate(results)
            for output in result.outputs
        ]
        return self._wrap(choices, _usage(results), is_chunk=False)

    def chunks(self, results: Sequence[RequestOutput | None]) -> list[Response]:
        """A chunk for each choice that has grown, and at the end the usage, if it is wanted."""
        chunks, finished = [], []
        for i, given in enumerate(results):
            if given is None or _lacks_prompt_logprobs(given):
                continue
            result = self._as_asked(given)
            for output in result.outputs:
                deltas = self._builder(result, i, output.index).deltas(output)
                chunks += [self._wrap([delta], None, is_chunk=True) for delta in deltas]
            if result.finished:
                finished.append(result)
        if self._request.stream_options.include_usage and len(finished) == len(results):
            chunks.append(self._wrap([], _usage(finished), is_chunk=True))
        return chunks

    def _builder(
        self, result: RequestOutput, prompt_index: int, output_index: int
    ) -> ChatChoiceBuilder | CompletionChoiceBuilder:
        """The `n` choices of the first prompt are numbered first, then those of the second."""
        request, tokenizer = self._request, self._tokenizer
        index = prompt_index * len(result.outputs) + output_index
        if index in self._builders:
            return self._builders[index]
        if isinstance(request, ChatCompletionRequest):
            assert tokenizer is not None  # Or the chat would have been refused.
            self._builders[index] = ChatChoiceBuilder(
                request, result, index, tokenizer, self._id, self._splits_reasoning
            )
        else:
            assert isinstance(request, CompletionRequest)
            self._builders[index] = CompletionChoiceBuilder(
                request, result, index, tokenizer, self._shows_special
            )
        return self._builders[index]

    def _as_asked(self, result: RequestOutput) -> RequestOutput:
        """Drops the one token that the engine generates for a request that wants none."""
        if not (isinstance(self._request, CompletionRequest) and self._request.only_echoes):
            return result
        outputs = [
            dataclasses.replace(
                x, text="", token_ids=[], logprobs=[], finish_reason=x.finish_reason and "length"
            )
            for x in result.outputs
        ]
        return dataclasses.replace(result, outputs=outputs)

    def _wrap(self, choices: list[Any], usage: UsageInfo | None, is_chunk: bool) -> Response:
        kind: Any = "text_completion"
        if self._is_chat:
            kind = "chat.completion.chunk" if is_chunk else "chat.completion"
        return Response(
            id=self._id,
            object=kind,
            created=self._created,
            model=self._model,
            choices=choices,
            usage=usage,
        )


def _lacks_prompt_logprobs(result: RequestOutput) -> bool:
    """One completion finds them for all, and another can get ahead of it."""
    rows = result.prompt_logprobs
    return rows is not None and len(rows) < len(result.prompt_token_ids)


def _usage(results: Sequence[RequestOutput]) -> UsageInfo:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(output.token_ids) for result in results for output in result.outputs)
    return UsageInfo(
        prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
    )
