"""Spreads requests over the `dp` replicas, which take each step together."""

import collections
import copy
import itertools
from typing import get_args

from dsa_jax.engine.scheduler import Scheduler, Step
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.limits import Limits, Stage


class Replicas:
    def __init__(self, limits: Limits, prefills: bool = True, decodes: bool = True) -> None:
        self.schedulers = [Scheduler(limits) for _ in range(limits.mesh.dp)]
        self.queue: collections.deque[Sequence] = collections.deque()
        self._limits, self._decodes_due = limits, 0
        self._prefills, self._decodes = prefills, decodes

    def next_step(self) -> Step | None:
        if not self._prefills:
            return self._decode()
        # One replica's prefill stalls all, so arrivals get a few steps in which to add up.
        if self._decodes_due and (step := self._decode()):
            self._decodes_due -= 1
            return step
        self._assign()
        if stages := [stage for s in self.schedulers if (stage := s.next_stage())]:
            self._decodes_due = 0
            # The earliest stage, so that replicas fall into step.
            stage = min(stages, key=get_args(Stage.__value__).index)
            return Step(False, [piece for s in self.schedulers for piece in s.prefill(stage)])
        self._decodes_due = len(self.schedulers) - 1
        return self._decode()

    def foresee(self) -> list[Step]:
        """The likely steps of the requests in hand. It changes nothing here."""
        limits, twin, steps = self._limits, copy.copy(self), list[Step]()
        queued = itertools.islice(self.queue, limits.mesh.dp * limits.max_num_seqs)
        twin.schedulers, twin.queue = copy.deepcopy((self.schedulers, collections.deque(queued)))
        while step := twin.next_step():
            steps.append(step)
            if step.decode:
                # As sequences finish, the batch will pass through the smaller buckets.
                sizes = (len(step.work) >> i for i in range(1, len(step.work).bit_length()))
                return steps + [Step(True, step.work[:size]) for size in sizes]
        return steps

    def remove(self, sequences: set[Sequence]) -> None:
        if any(s.seat < 0 for s in sequences):
            self.queue = collections.deque(s for s in self.queue if s not in sequences)
        for scheduler in self.schedulers:
            scheduler.remove(sequences)

    def _decode(self) -> Step | None:
        work = [piece for s in self.schedulers if self._decodes for piece in s.decode()]
        return Step(True, work) if work else None

    def _assign(self) -> None:
        """Gives each replica about one step's prefill. The rest waits for whichever frees up."""
        limits, schedulers = self._limits, self.schedulers
        rows = [sum(s.length for s in scheduler.waiting) for scheduler in schedulers]
        while self.queue:
            loads = [len(scheduler.running) + len(scheduler.waiting) for scheduler in schedulers]
            able = [
                i
                for i, load in enumerate(loads)
                if load < limits.max_num_seqs and rows[i] < limits.step_rows
            ]
            if not able:
                return
            sequence = self.queue.popleft()
            least = min(loads[i] for i in able)
            idlest = [i for i in able if loads[i] == least]
            sequence.replica = max(idlest, key=lambda i: len(schedulers[i].cached_pages(sequence)))
            schedulers[sequence.replica].waiting.append(sequence)
            rows[sequence.replica] += sequence.length
