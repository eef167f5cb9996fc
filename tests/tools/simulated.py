"""An engine whose times are known, for testing the timers."""

import contextlib

import pytest

from dsa_jax.tools.bench import measure


class SimulatedDriver(measure.Driver):
    """It is its own clock. `noise` has extra seconds for its first calls."""

    STEP, TOKEN = 0.01, 1e-4  # Seconds for a step of any batch, and to prefill a token.

    def __init__(self, max_model_len=16384, max_num_seqs=256, compile_once=0, noise=()):
        super().__init__(1000, max_model_len, max_num_seqs)
        self.now = self.steps = self.compile_seconds = 0
        self._compile_once, self._noise, self._cached = compile_once, iter(noise), set()

    def perf_counter(self):
        return self.now

    @contextlib.contextmanager
    def as_the_clock(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(measure, "time", self)
            yield

    def complete(self, prompts, params):
        counts = [keywords["max_tokens"] for keywords in params]
        for prompt, count in zip(prompts, counts, strict=True):
            assert len(prompt) + count <= self.max_model_len
            self.now += self.TOKEN * len(prompt) * (tuple(prompt) not in self._cached)
            self._cached.add(tuple(prompt))
        self.now += self._compile_once - self.compile_seconds
        self.compile_seconds = self._compile_once
        self.now += self.STEP * max(counts) + next(self._noise, 0)
        self.steps += max(counts)
        return [[0] * count for count in counts]

    def reset_prefix_cache(self):
        self._cached.clear()
