"""The loop that launches a step, and then reads the results of the one before it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from dsa_jax.engine.runner import Launched, Runner
from dsa_jax.engine.sampler import Scored
from dsa_jax.engine.scheduler import Scheduler, Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.outputs import Logprob, Logprobs


class Engine:
    def __init__(self, runner: Runner, tokenizer: Tokenizer | None) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner.limits)
        self.lock = threading.RLock()
        self._tokenizer = tokenizer
        self._live: dict[Sequence, None] = {}  # An ordered set.
        self._abandoned: list[Sequence] = []
        self._launched: Launched | None = None
        self._changing = self._state_lost = False

    def add(self, sequences: list[Sequence]) -> None:
        with self._change():
            self._live |= dict.fromkeys(sequences)
            self.scheduler.waiting.extend(sequences)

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
                self.runner.reset()
                self._state_lost = False
            step = self.scheduler.next_step()
            earlier, self._launched = self._launched, step and self.runner.launch(step)
            if earlier is not None:
                self._collect(earlier)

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
        self.scheduler, self._launched = Scheduler(self.runner.limits), None
        self._live = {s: None for s in self._live if s.finish_reason is None}
        for sequence in self._live:
            sequence.leave_device()
            sequence.in_flight = 0
        self.scheduler.waiting.extend(self._live)

    def _remove(self, sequences: Iterable[Sequence]) -> None:
        leaving = {s for s in sequences if s in self._live}
        for sequence in leaving:
            del self._live[sequence]
        self.scheduler.remove(leaving)

    def _collect(self, launched: Launched) -> None:
        results, work = jax.device_get(launched.results), launched.step.work
        if launched.hidden is not None:
            hidden = np.asarray(launched.hidden)
            for piece, row in zip(work, launched.first_rows, strict=True):
                if piece.sequence.owes_prompt_logprobs:
                    self._score_prompt(piece, hidden[row : row + piece.extend_len])
        tokens = (results.ids[:, 0] if isinstance(results, Scored) else results).tolist()
        emitters = [piece.sequence for piece in work if piece.emits]
        for i, sequence in enumerate(emitters):
            # One that stopped a step ago has been given a token too many.
            if sequence in self._live:
                count = sequence.params.logprobs
                sequence.in_flight -= 1
                sequence.append(
                    tokens[i], None if count is None else self._logprobs(results, i, count)
                )
        self._remove(s for s in emitters if s.finish_reason is not None)

    def _score_prompt(self, work: Work, hidden: np.ndarray) -> None:
        sequence = work.sequence
        # The row at a position scores the next token.
        first = len(sequence.prompt_logprobs) - 1
        last = min(work.cached_len + work.extend_len, sequence.prompt_len - 1)
        if first < last:
            rows = hidden[first - work.cached_len : last - work.cached_len]
            scored = self.runner.score_rows(rows, sequence.token_ids[first + 1 : last + 1])
            count = sequence.params.prompt_logprobs or 0
            sequence.prompt_logprobs += [self._logprobs(scored, i, count) for i in range(len(rows))]

    def _logprobs(self, scored: Scored, row: int, count: int) -> Logprobs:
        chosen, *others = zip(scored.ids[row].tolist(), scored.logprobs[row].tolist(), strict=True)
        likeliest = sorted(others, key=lambda pair: -pair[1])[:count]
        ranked = [(chosen, int(scored.rank[row])), *((x, i + 1) for i, x in enumerate(likeliest))]
        return {token: Logprob(value, rank, self._spell(token)) for (token, value), rank in ranked}

    def _spell(self, token: int) -> str | None:
        return self._tokenizer.decode([token], controls=True) if self._tokenizer else None
