"""Times the prefill and the decoding of one request, in a single run of it."""

import time
from typing import NamedTuple

from dsa_jax.engine.engine import Engine
from dsa_jax.errors import RefusalError
from dsa_jax.tools.bench.measure import greedy


class TimedRequest(NamedTuple):
    tokens: list[int]
    first_token_seconds: float
    decoded: int  # The tokens that came after those seconds.
    decode_seconds: float


def time_request(engine: Engine, prompt: list[int], max_tokens: int) -> TimedRequest:
    """Generates greedily, again if it had to compile. The engine must have no prefix cache."""
    while True:
        request = engine.processor.make_request(prompt, greedy(max_tokens, detokenize=False))
        [sequence], compile_seconds = request.sequences, engine.compile_seconds
        start = time.perf_counter()
        engine.add_request(request)
        while not sequence.finished and len(sequence.token_ids) == len(prompt):
            engine.step()
        first_token, length = time.perf_counter(), len(sequence.token_ids)
        while not sequence.finished:
            engine.step()
        end, ids = time.perf_counter(), sequence.token_ids
        if request.error is not None:
            raise RefusalError(request.error)
        if engine.compile_seconds == compile_seconds:
            decoded = len(ids) - length
            return TimedRequest(ids[len(prompt) :], first_token - start, decoded, end - first_token)
