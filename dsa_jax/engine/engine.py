"""The loop that launches a step, and then reads the results of the one before it."""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from dsa_jax.engine.replicas import Replicas
from dsa_jax.engine.scheduler import Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.outputs import Logprob, Logprobs
from dsa_jax.runtime.runner import Launched, Runner
from dsa_jax.runtime.steps import count_accepted
from dsa_jax.sampling.sampler import Scored
from dsa_jax.sharding import hosts


class Engine:
    def __init__(self, runner: Runner, tokenizer: Tokenizer | None) -> None:
        self.runner, self.runners = runner, [runner]
        self.lock = threading.RLock()
        self.totals: collections.Counter[str] = collections.Counter()
        self._tokenizer = tokenizer
        self._live: dict[Sequence, None] = {}  # An ordered set.
        self._abandoned: list[Sequence] = []
        self._changing = self._state_lost = False
        self._forget_steps()

    @property
    def compile_seconds(self) -> float:
        return sum(runner.programs.seconds for runner in self.runners)

    def _forget_steps(self) -> None:
        self.intake = self.replicas = Replicas(self.runner.options.limits)
        self._launched: Launched | None = None

    def add(self, sequences: list[Sequence]) -> None:
        with self._change():
            self._live |= dict.fromkeys(sequences)
            self.intake.queue.extend(sequences)

    def abandon(self, sequences: list[Sequence]) -> None:
        """Gives up the pages of those that have not finished."""
        with self.lock:
            self._abandoned += sequences
            # The garbage collector can close a stream in the middle of a step.
            if not self._changing:
                with self._change():
                    pass

    def step(self) -> None:
        with self._change():
            if self._state_lost:
                for runner in self.runners:
                    runner.reset()
                self._state_lost = False
            self._advance()

    def _advance(self) -> None:
        step = self.replicas.next_step()
        launched = step and self.runner.launch(step, self.replicas.foresee)
        earlier, self._launched = self._launched, launched
        if earlier is not None:
            self._collect(earlier, self.runner)

    @contextlib.contextmanager
    def without_cache(self) -> Iterator[None]:
        """Lends the cache's memory. The next step takes it back, and recomputes open streams."""
        with self._change():
            self._restart()
            self.runner.free()
            yield

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        """An error or Ctrl-C can strike anywhere, so it is never undone: all is rebuilt instead."""
        with self.lock:
            try:
                self._changing = True
                yield
                abandoned, self._abandoned = self._abandoned, []
                self._remove(abandoned)
            except BaseException:
                self._restart()
                raise
            finally:
                self._changing = False

    def _restart(self) -> None:
        self._state_lost = True
        self._forget_steps()
        self._live = {s: None for s in self._live if s.finish_reason is None}
        for sequence in self._live:
            sequence.leave_device()
            sequence.in_flight = 0
        self.intake.queue.extend(self._live)

    def _remove(self, sequences: Iterable[Sequence]) -> None:
        leaving = {s for s in sequences if s in self._live}
        for sequence in leaving:
            del self._live[sequence]
        self._unschedule(leaving)

    def _unschedule(self, sequences: set[Sequence]) -> None:
        self.replicas.remove(sequences)

    def _collect(self, launched: Launched, runner: Runner) -> None:
        emitted, placed = jax.device_get(launched.emitted), launched.placed
        if launched.hidden is not None:
            hidden = hosts.fetch(launched.hidden)
            for piece, rows in placed.scored_rows:
                self._score_prompt(piece, hidden[rows], runner)
        tokens, accepted = emitted.tokens.tolist(), count_accepted(emitted).tolist()
        for i, sequence in placed.emitters.items():
            # One that stopped a step ago has been given a step too many.
            if sequence not in self._live:
                continue
            sequence.in_flight -= 1
            if emitted.proposals is not None:
                sequence.accepted.append(accepted[i])
                self.totals.update(rounds=1, accepted=accepted[i])
            count = sequence.params.logprobs
            for j, token in enumerate(tokens[i][: accepted[i] + 1]):
                logprobs = None if count is None else self._logprobs(emitted.scored, (i, j), count)
                sequence.append(token, logprobs)
                self.totals["tokens"] += 1
                if sequence.finish_reason is not None:
                    break
        self._remove(s for s in placed.emitters.values() if s.finish_reason is not None)

    def _score_prompt(self, work: Work, hidden: np.ndarray, runner: Runner) -> None:
        sequence = work.sequence
        # The row at a position scores the next token.
        first = len(sequence.prompt_logprobs) - 1
        last = min(work.end, sequence.prompt_len - 1)
        if first < last:
            rows = hidden[first - work.cached_len : last - work.cached_len]
            scored = runner.score_rows(rows, sequence.token_ids[first + 1 : last + 1])
            count = sequence.params.prompt_logprobs or 0
            sequence.prompt_logprobs += [self._logprobs(scored, i, count) for i in range(len(rows))]

    def _logprobs(self, scored: Scored, row: int | tuple[int, int], count: int) -> Logprobs:
        chosen, *others = zip(scored.ids[row].tolist(), scored.logprobs[row].tolist(), strict=True)
        likeliest = sorted(others, key=lambda pair: -pair[1])[:count]
        ranked = [(chosen, int(scored.rank[row])), *((x, i + 1) for i, x in enumerate(likeliest))]
        return {token: Logprob(value, rank, self._spell(token)) for (token, value), rank in ranked}

    def _spell(self, token: int) -> str | None:
        return self._tokenizer.decode([token], controls=True) if self._tokenizer else None
