"""Times one request from its prompt to its last token."""

import dataclasses
import time

import numpy as np

from dsa_jax.engine import offline
from dsa_jax.engine.engine import Engine
from dsa_jax.tools.bench.measure import greedy


@dataclasses.dataclass(frozen=True)
class GenerationResult:
    prompt_tokens: int
    output_tokens: int
    warm_up_seconds: float  # The first request, with its compilation.
    first_token_seconds: float
    decode_tokens_per_second: float


def bench_generation(engine: Engine, prompt_tokens: int, output_tokens: int) -> GenerationResult:
    """Times one greedy request whose prompt is random tokens.

    Decoding is timed as the difference between a long and a one-token request, both from the cached
    prompt, so that a long prefill's noise does not drown it.
    """
    rng = np.random.default_rng(0)

    def seconds(prompt: np.ndarray, max_tokens: int) -> float:
        start = time.perf_counter()
        offline.generate(engine, [prompt], greedy(max_tokens))
        return time.perf_counter() - start

    other, prompt = rng.integers(engine.config.model.vocab_size, size=(2, prompt_tokens))
    warm_up = seconds(other, output_tokens)
    seconds(other, 1)  # Compiles the short prefill that follows a cache hit.
    first_token = seconds(prompt, 1)
    decode = seconds(prompt, output_tokens) - seconds(prompt, 1)
    rate = (output_tokens - 1) / decode
    return GenerationResult(prompt_tokens, output_tokens, warm_up, first_token, rate)
