"""Times an engine's work, leaving its compilation out."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dsa_jax.engine import executor, offline
from dsa_jax.engine.data_parallel import DataParallelScheduler
from dsa_jax.engine.engine import Engine
from dsa_jax.outputs import RequestOutput
from dsa_jax.sampling_params import SamplingParams

type Prompts = list[list[int]]


class Timed(NamedTuple):
    seconds: float
    results: list[RequestOutput]


def greedy(max_tokens: int, **changes: Any) -> SamplingParams:
    """Parameters that generate exactly `max_tokens`, greedily unless `changes` says otherwise."""
    changes.setdefault("temperature", 0)
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **changes)


def precompile(engine: Engine, batches: Iterable[Prompts], **sampling: Any) -> None:
    """Compiles the programs of these batches together, without running their long prefills.

    It leaves out the smaller decode steps, since requests of one length end together.
    """
    steps = []
    for prompts in batches:
        scheduler = DataParallelScheduler(engine.config.limits)
        for tokens in (1, 8):  # The first fills the prefix cache.
            params = greedy(tokens, **sampling)
            requests = (engine.processor.make_request(prompt, params) for prompt in prompts)
            sequences = [sequence for request in requests for sequence in request.sequences]
            scheduler.queue.extend(sequences)
            steps += [
                x for x in scheduler.upcoming_steps() if x.prefill or len(x.decode) == len(prompts)
            ]
            while (step := scheduler.schedule()) and step.prefill:
                pass
            scheduler.remove(set(sequences))
    executor.compile_steps(engine.runner, steps)


def timed(
    engine: Engine,
    make_prompts: Callable[[], Prompts],
    params: SamplingParams | list[SamplingParams],
) -> Timed:
    """Generates repeatedly until a run compiles nothing, and returns that run's time."""
    while True:
        prompts, compile_seconds = make_prompts(), engine.compile_seconds
        start = time.perf_counter()
        results = offline.generate(engine, prompts, params)
        if engine.compile_seconds == compile_seconds:
            return Timed(time.perf_counter() - start, results)


def time_decoding(engine: Engine, prompts: Prompts, tokens: int, **sampling: Any) -> Timed:
    """The time to decode `tokens - 1` tokens for each prompt, as the median of three runs.

    It is the time for `tokens` less the time for one token, both from cached prompts.
    """
    offline.generate(engine, prompts, greedy(1))  # Fills the prefix cache.
    timed(engine, lambda: prompts, greedy(4, **sampling))
    differences = []
    for _ in range(3):
        first, whole = (timed(engine, lambda: prompts, greedy(n, **sampling)) for n in (1, tokens))
        differences.append(whole.seconds - first.seconds)
    return Timed(statistics.median(differences), whole.results)
