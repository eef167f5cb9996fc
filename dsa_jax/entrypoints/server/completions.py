"""Answers a request in any dialect, from its body to its last byte."""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
import time
import traceback
import uuid
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dsa_jax.common.files import decode_text
from dsa_jax.common.limited_process import abandon_on_exit
from dsa_jax.engine.online import EngineError, EngineThread, Job
from dsa_jax.engine.request import Request
from dsa_jax.entrypoints.server.http import (
    EventStream,
    HTTPError,
    error_json,
    error_response,
    read_body,
    unless_client_leaves,
)
from dsa_jax.entrypoints.server.metrics import Metrics
from dsa_jax.errors import RefusalError
from dsa_jax.outputs import RequestOutput
from dsa_jax.protocol.bodies import parse_body
from dsa_jax.protocol.dialects import Dialect
from dsa_jax.protocol.errors import Failure
from dsa_jax.protocol.reply import Reply
from dsa_jax.protocol.requests import OpenAIRequest, RequestDefaults
from dsa_jax.sampling.masks import is_dead_end

logger = logging.getLogger(__name__)

# Going through these lists holds up other requests: the first two for every token, the rest once.
_MOST_ENTRIES = {
    "stop": 256,
    "stop_token_ids": 1024,
    "messages": 16384,
    "allowed_token_ids": 262144,
}
_PREPARING_THREADS = 8

type _Results = list[RequestOutput | None]


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    """The settings of the server itself. Each but `defaults` is a flag of `dsa-jax serve`."""

    model_names: Sequence[str]  # Requests may give any of them. Responses give the first.
    defaults: RequestDefaults = dataclasses.field(default_factory=RequestDefaults)
    api_key: str | None = dataclasses.field(default=None, repr=False)
    max_queued_requests: int = 1024


class Completions:
    """Serves every dialect. The event loop only passes tokens on, and threads do the slow work."""

    def __init__(self, thread: EngineThread, options: ServerOptions, metrics: Metrics) -> None:
        self._thread, self._options, self._metrics = thread, options, metrics
        limits = thread.engine.config.limits
        self._capacity = limits.mesh.dp * limits.max_num_seqs + options.max_queued_requests
        self._num_open = 0
        # Not the loop's own threads, in which streams would queue behind long prompts.
        self._preparers = ThreadPoolExecutor(_PREPARING_THREADS, "dsa-jax prepare")
        # A thread for each request that may wait for a grammar, so that no other waits behind it.
        self._form_preparers = ThreadPoolExecutor(self._capacity, "dsa-jax prepare form")

    async def answer(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        """Whatever goes wrong, the client gets an error body, and its request is freed."""
        arrival, events = time.monotonic(), EventStream(send, dialect)

        async def respond(data: bytes) -> None:
            reply, requests = await self._prepare(dialect, data)
            body = reply.request
            async with contextlib.aclosing(self._results(body, requests, arrival)) as results:
                if body.stream:
                    await _stream(reply, results, events, body.wants_logprobs)
                else:
                    text = await _whole(reply, results)
                    await Response(text, media_type="application/json")(scope, receive, send)

        self._num_open += 1
        try:
            self._check_room()
            if (data := await read_body(scope, receive)) is not None:
                await unless_client_leaves(receive, respond(data))
        except Exception as error:
            failure = self._as_failure(error)
            if events.is_open:
                await events.send([error_json(failure, dialect)], is_last=True)
            else:
                await error_response(failure, dialect)(scope, receive, send)
        finally:
            self._num_open -= 1

    def _check_room(self) -> None:
        if self._thread.stop_reason is not None:
            raise EngineError(self._thread.stop_reason)
        if self._num_open > self._capacity:
            message = f"the queue is full, with {self._capacity} open requests: try again later"
            raise HTTPError(503, message, "queue_full")

    async def _prepare(self, dialect: Dialect, data: bytes) -> tuple[Reply[Any], list[Request]]:
        """Parses, checks and tokenizes, so that all refusals come before the status is sent."""
        loop, processor = asyncio.get_running_loop(), self._thread.engine.processor
        body = await loop.run_in_executor(self._preparers, self._parse, dialect, data)

        def prepare() -> tuple[Reply[Any], list[Request]]:
            defaults, model = self._options.defaults, self._options.model_names[0]
            requests = body.to_engine_requests(processor, defaults, clip=True)
            name = uuid.uuid4().hex
            return dialect.reply(body, processor, defaults, request_id=name, model=model), requests

        threads = self._form_preparers if body.may_have_form else self._preparers
        with abandon_on_exit():  # A template or a grammar stops when its client leaves.
            return await loop.run_in_executor(threads, contextvars.copy_context().run, prepare)

    def _parse(self, dialect: Dialect, data: bytes) -> OpenAIRequest:
        fields = parse_body(decode_text(data, "the body"), "the body")
        names = self._options.model_names
        if (model := fields.get("model")) not in (None, "", *names):
            message = f"the model {model!r} is not served here: use {names[0]!r}"
            raise HTTPError(404, message, "model_not_found", "model")
        for name, most in _MOST_ENTRIES.items():
            if isinstance(fields.get(name), list) and len(fields[name]) > most:
                raise HTTPError(400, f"{name} may have at most {most} entries", param=name)
        return dialect.parse(fields)

    async def _results(
        self, body: OpenAIRequest, requests: list[Request], arrival: float
    ) -> AsyncGenerator[_Results]:
        not_started = set(range(len(requests)))
        growing = self._thread.results(Job(body.stream), requests)
        async with contextlib.aclosing(growing):
            async for results in growing:
                for i, result in enumerate(results):
                    if result is None:
                        continue
                    for output in result.outputs:
                        if output.error is not None:
                            raise HTTPError(400 if is_dead_end(output.error) else 500, output.error)
                    if i in not_started:
                        not_started.remove(i)
                        seconds = time.monotonic() - arrival
                        self._metrics.record_first_token(len(result.prompt_token_ids), seconds)
                yield results

    def _as_failure(self, error: Exception) -> Failure:
        if isinstance(error, HTTPError):
            return error.failure
        if isinstance(error, RefusalError):
            return Failure.of(error)
        if isinstance(error, EngineError):
            return Failure(500 if self._thread.stop_reason is None else 503, str(error))
        # Not the exception's message, which could quote the request.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("a request met a bug: %s\n%s", type(error).__name__, frames)
        return Failure(500, f"this is a bug in dsa-jax: {type(error).__name__}: {error}")


async def _whole(reply: Reply[Any], growing: AsyncGenerator[_Results]) -> str:
    """The JSON of the response, once all results have finished."""
    last: Any = None
    async for results in growing:
        last = results
    return await asyncio.to_thread(lambda: reply.response(last).model_dump_json())


async def _stream(
    reply: Reply[Any], growing: AsyncGenerator[_Results], events: EventStream, has_logprobs: bool
) -> None:
    def chunks(results: _Results) -> list[str]:
        return [chunk.model_dump_json() for chunk in reply.chunks(results)]

    await events.open()
    async for results in growing:
        # Logprobs can be thousands at once, after `echo` or for a client that fell behind.
        new = await asyncio.to_thread(chunks, results) if has_logprobs else chunks(results)
        if new:
            await events.send(new)
    await events.send([], is_last=True)
