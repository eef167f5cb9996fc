"""The form of reply that chat and completions share: a list of choices, and the usage."""

import abc
import functools
from collections.abc import Sequence
from typing import ClassVar, Protocol

import pydantic

from dsa_jax.outputs import CompletionOutput, RequestOutput
from dsa_jax.protocol.reply import Reply
from dsa_jax.protocol.requests import OpenAIRequest


class Usage(pydantic.BaseModel):
    """Token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Response(pydantic.BaseModel):
    """A whole response, or a chunk of a stream. `object` says which kind its choices are."""

    id: str
    object: str
    created: int
    model: str
    choices: list[pydantic.SerializeAsAny[pydantic.BaseModel]]
    usage: Usage | None = None


class ChoiceRenderer(Protocol):
    """Renders one completion. Call `whole` once, or `deltas` as often as the output grows.

    A whole choice is the one delta of a finished output, so that the two cannot differ.
    """

    def whole(self, output: CompletionOutput) -> pydantic.BaseModel: ...

    def deltas(self, output: CompletionOutput) -> Sequence[pydantic.BaseModel]:
        """What the output has gained since the last call."""


class ChoicesReply[R: OpenAIRequest](Reply[R]):
    """A reply with a choice for each of the `n` outputs of each prompt."""

    RESPONSE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    @functools.cached_property
    def _renderers(self) -> dict[int, ChoiceRenderer]:
        return {}

    def response(self, results: Sequence[RequestOutput]) -> Response:
        results = list(map(self._as_asked, results))
        choices = [
            self._renderer(result, i, output.index).whole(output)
            for i, result in enumerate(results)
            for output in result.outputs
        ]
        return self._wrap(self.RESPONSE_OBJECT, choices, _usage(results))

    def chunks(self, results: Sequence[RequestOutput | None]) -> list[Response]:
        """A chunk for each choice that has grown, and at the end the usage, if it is wanted."""
        chunks, finished = [], []
        for i, given in enumerate(results):
            if given is None or _lacks_prompt_logprobs(given):
                continue
            result = self._as_asked(given)
            for output in result.outputs:
                deltas = self._renderer(result, i, output.index).deltas(output)
                chunks += [self._wrap(self.CHUNK_OBJECT, [delta]) for delta in deltas]
            if result.finished:
                finished.append(result)
        if self.request.stream_options.include_usage and len(finished) == len(results):
            chunks.append(self._wrap(self.CHUNK_OBJECT, [], _usage(finished)))
        return chunks

    @abc.abstractmethod
    def _new_renderer(self, result: RequestOutput, index: int) -> ChoiceRenderer:
        """The renderer of the choice with this index, which is one of the result's outputs."""

    def _as_asked(self, result: RequestOutput) -> RequestOutput:
        """The result without what the engine has added to the request."""
        return result

    def _renderer(self, result: RequestOutput, prompt_index: int, of_n: int) -> ChoiceRenderer:
        """The `n` choices of the first prompt are numbered first, then those of the second."""
        index = prompt_index * len(result.outputs) + of_n
        if index not in self._renderers:
            self._renderers[index] = self._new_renderer(result, index)
        return self._renderers[index]

    def _wrap(
        self, kind: str, choices: list[pydantic.BaseModel], usage: Usage | None = None
    ) -> Response:
        return Response(
            id=self.id,
            object=kind,
            created=self.created,
            model=self.model,
            choices=choices,
            usage=usage,
        )


def _lacks_prompt_logprobs(result: RequestOutput) -> bool:
    """One completion finds them for all, and another can get ahead of it."""
    rows = result.prompt_logprobs
    return rows is not None and len(rows) < len(result.prompt_token_ids)


def _usage(results: Sequence[RequestOutput]) -> Usage:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(output.token_ids) for result in results for output in result.outputs)
    return Usage(
        prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion
    )
