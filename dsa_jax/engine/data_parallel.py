"""Spreads requests over the `dp` replicas, which take each step together."""

import collections
import copy
import itertools

from dsa_jax.engine.scheduler import Scheduler, Step
from dsa_jax.engine.sequence import NO_SEAT, Sequence
from dsa_jax.runtime.limits import STAGES, Limits


class DataParallelScheduler:
    """One queue in front of a scheduler for each replica. Prefill goes before decoding.

    In an engine with a prefill mesh, one of these only `prefills`, and another only `decodes`.
    """

    def __init__(self, limits: Limits, prefills: bool = True, decodes: bool = True) -> None:
        self.replicas = [Scheduler(limits) for _ in range(limits.mesh.dp)]
        self.queue: collections.deque[Sequence] = collections.deque()
        self._limits, self._prefills, self._decodes = limits, prefills, decodes
        self._decodes_due = 0

    def schedule(self, interleave: bool = False) -> Step | None:
        """The next step, or None if nothing can run until a launched step is read.

        With `interleave`, sequences that are decoding wait for at most one brief prefill step.
        """
        if not self._prefills:
            return self._schedule_decode()
        # One replica's prefill stalls all, so arrivals get a few steps in which to add up.
        if self._decodes_due and (step := self._schedule_decode()):
            self._decodes_due -= 1
            return step
        self._distribute()
        if stages := [stage for replica in self.replicas if (stage := replica.next_stage())]:
            stage = min(stages, key=STAGES.index)  # The earliest, so that replicas fall into step.
            brief = interleave and self._is_decoding()
            work = [piece for x in self.replicas for piece in x.schedule_prefill(stage, brief)]
            self._decodes_due = int(interleave and self._is_decoding())
            return Step(is_decode=False, work=work)
        self._decodes_due = len(self.replicas) - 1
        return self._schedule_decode()

    def upcoming_steps(self) -> list[Step]:
        """The steps that the present requests are likely to need. It schedules on a copy."""
        limits, twin, steps = self._limits, copy.copy(self), list[Step]()
        queued = itertools.islice(self.queue, limits.mesh.dp * limits.max_num_seqs)
        twin.replicas, twin.queue = copy.deepcopy((self.replicas, collections.deque(queued)))
        while step := twin.schedule():
            steps.append(step)
            if step.is_decode:
                # As sequences finish, the batch will pass through the smaller buckets.
                sizes = (len(step.work) >> i for i in range(1, len(step.work).bit_length()))
                return steps + [step._replace(work=step.work[:size]) for size in sizes]
        return steps

    def remove(self, sequences: set[Sequence]) -> None:
        if any(sequence.seat == NO_SEAT for sequence in sequences):
            self.queue = collections.deque(s for s in self.queue if s not in sequences)
        for replica in self.replicas:
            replica.remove(sequences)

    def _is_decoding(self) -> bool:
        return any(sequence.decoding for x in self.replicas for sequence in x.running)

    def _schedule_decode(self) -> Step | None:
        if not self._decodes:
            return None
        work = [piece for replica in self.replicas for piece in replica.schedule_decode()]
        return Step(is_decode=True, work=work) if work else None

    def _distribute(self) -> None:
        """Gives each replica about one step's prefill. The rest waits for whichever frees up."""
        limits, replicas = self._limits, self.replicas
        rows = [sum(sequence.length for sequence in replica.waiting) for replica in replicas]
        while self.queue:
            loads = {
                i: load
                for i, replica in enumerate(replicas)
                if (load := len(replica.running) + len(replica.waiting)) < limits.max_num_seqs
                and rows[i] < limits.step_rows
            }
            if not loads:
                return
            sequence = self.queue.popleft()
            idlest = [i for i, load in loads.items() if load == min(loads.values())]
            sequence.replica = max(idlest, key=lambda i: len(replicas[i].cached_pages(sequence)))
            replicas[sequence.replica].waiting.append(sequence)
            rows[sequence.replica] += sequence.length
