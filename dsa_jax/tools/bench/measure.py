"""The timers of every benchmark that runs an engine."""

import abc
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

type Prompts = list[list[int]]


class Figure(NamedTuple):
    name: str
    value: float
    unit: str


class Driver(abc.ABC):
    """An engine, as a benchmark sees it.

    Attributes:
        max_num_seqs: The most requests that run at a time, on all replicas.
    """

    def __init__(self, vocab_size: int, max_model_len: int, max_num_seqs: int) -> None:
        self.vocab_size = vocab_size
        self.max_model_len = max_model_len
        self.max_num_seqs = max_num_seqs
        self._rng = np.random.default_rng(0)

    @abc.abstractmethod
    def complete(self, prompts: Prompts, params: list[dict[str, Any]]) -> Prompts:
        """The output tokens of each prompt, given the keywords of its `SamplingParams`."""

    def agree(self, wants_another_run: bool) -> bool:
        """Whether any of the engine's processes wants one. All must make the same calls."""
        return wants_another_run

    def generate(self, prompts: Prompts, tokens: int | Sequence[int], **sampling: Any) -> Prompts:
        """Exactly `tokens` tokens after each prompt, greedy unless `sampling` says otherwise."""
        counts = [tokens] * len(prompts) if isinstance(tokens, int) else list(tokens)
        shared = {"temperature": 0, "ignore_eos": True, "detokenize": False} | sampling
        outputs = self.complete(prompts, [shared | {"max_tokens": count} for count in counts])
        if list(map(len, outputs)) != counts:
            raise RuntimeError("a request ended early, so its time would mean nothing")
        return outputs

    def new_prompts(self, *lengths: int) -> Prompts:
        """Random token ids, which no cache has seen."""
        return [self._rng.integers(self.vocab_size, size=length).tolist() for length in lengths]


def seconds(
    driver: Driver, prompts: Prompts, tokens: int | Sequence[int], **sampling: Any
) -> float:
    """From the call that submits these requests to their results."""
    start = time.perf_counter()
    driver.generate(prompts, tokens, **sampling)
    return time.perf_counter() - start


def prefill_seconds(driver: Driver, length: int) -> float:
    """The time to the first token of a new prompt, after one prompt as a warm-up.

    It is the best of three runs, or of one where that is too long for the host's noise to show.
    """
    seconds(driver, driver.new_prompts(length), 1)
    times = [seconds(driver, driver.new_prompts(length), 1)]
    if times[0] < 2:
        times += [seconds(driver, driver.new_prompts(length), 1) for _ in range(2)]
    return min(times)


def decode_rate(driver: Driver, prompts: Prompts, tokens: int, **sampling: Any) -> float:
    """Tokens a second over all requests, while each decodes `tokens` after its first.

    The time is that of the whole outputs less that of the first tokens. Both come from cached
    prompts, so that a long prefill's noise does not drown the difference, and each is the best of
    two runs.
    """
    # The first run fills the prefix cache, and the second compiles what follows a hit.
    for warm_up in (4, 20):
        driver.generate(prompts, min(warm_up, tokens + 1), **sampling)
    while True:
        runs = [
            [seconds(driver, prompts, n, **sampling) for n in (tokens + 1, 1)] for _ in range(2)
        ]
        whole, first = np.min(runs, axis=0).tolist()
        # Noise can outweigh a few quick steps. All runs are then new, as the load may have changed.
        if not driver.agree(whole <= first):
            return len(prompts) * tokens / (whole - first)
