"""Spreads requests over the `dp` replicas, which take each step together."""

import collections
import copy
import dataclasses
import itertools
from typing import NamedTuple

from dsa_jax.engine.round_sizes import RoundSizes, possible_rows
from dsa_jax.engine.scheduler import Scheduler, Work
from dsa_jax.engine.sequence import NO_SEAT, Sequence
from dsa_jax.engine.shared_prefixes import Group, find_groups
from dsa_jax.engine.step import Step
from dsa_jax.pallas_kernels.common.arrays import cdiv, round_up
from dsa_jax.runtime.limits import STAGES, Limits, Stage

# A mixed step leaves rows to the next one if the alternative is more padding than this.
_TOLERABLE_PADDING = 64


class _Decoding(NamedTuple):
    """The decoding that the next step could do, before pages are found for it."""

    by_replica: list[list[Work]]
    sequences: int  # On the busiest rank.
    round_rows: int
    plain: bool  # See `Limits.decoding_is_plain`.
    groups: list[Group]
    steps: int


class DataParallelScheduler:
    """One queue in front of a scheduler for each replica.

    Decoding rides in the same step as prefill where it can, and otherwise prefill goes first.
    In an engine with a prefill mesh, one of these only `prefills`, and another only `decodes`.
    """

    def __init__(self, limits: Limits, prefills: bool = True, decodes: bool = True) -> None:
        self.replicas = [Scheduler(limits) for _ in range(limits.mesh.dp)]
        self.queue: collections.deque[Sequence] = collections.deque()
        self._limits, self._prefills, self._decodes = limits, prefills, decodes
        self.forget_history()

    def forget_history(self) -> None:
        """Makes the next choices independent of earlier steps."""
        self.round_sizes = RoundSizes(self._limits.round_rows)
        self._decodes_due = 0

    def schedule(self, interleave: bool = False) -> Step | None:
        """The next step, or None if nothing can run until a launched step is read.

        With `interleave`, sequences that are decoding wait for at most one brief prefill step.
        """
        if self._prefills:
            self._distribute()
        decoding = self._plan_decoding()
        if decoding is None:
            self._decodes_due = 0
            stage = self._next_stage()
            return stage and self._schedule_prefill(stage, interleave)
        if self._can_mix(decoding):
            return self._schedule_mixed(decoding, interleave)
        if not self._decodes_due and (stage := self._next_stage()):
            return self._schedule_prefill(stage, interleave)
        # One replica's prefill stalls all, so arrivals get a few steps in which to add up.
        self._decodes_due = (self._decodes_due or len(self.replicas)) - 1
        step = self._schedule_decode(decoding)
        return step if step.decode else None

    def upcoming_steps(self) -> list[Step]:
        """The steps that the present requests are likely to need. It schedules on a copy."""
        limits, twin, steps = self._limits, copy.copy(self), list[Step]()
        queued = collections.deque(
            itertools.islice(self.queue, limits.mesh.dp * limits.max_num_seqs)
        )
        state = self.replicas, queued, self.round_sizes
        twin.replicas, twin.queue, twin.round_sizes = copy.deepcopy(state)
        while step := twin.schedule():
            steps.append(step)
            if not step.prefill:
                return steps + self._smaller_steps(step)
        return steps

    def _smaller_steps(self, step: Step) -> list[Step]:
        """As its sequences finish, a decode step passes through the smaller buckets."""
        limits, steps = self._limits, []
        ranks = limits.mesh.dp * limits.mesh.cp
        counts = range(1, len(step.decode) + 1)
        largest = {limits.padded_batch_size(cdiv(count, ranks)): count for count in counts}
        for count in reversed(largest.values()):
            work = [step.decode[i * len(step.decode) // count] for i in range(count)]
            sequences = cdiv(count, ranks)
            for rows in possible_rows(limits.round_rows, sequences):
                steps.append(Step([], work, rows, self._find_groups(work, sequences, rows)))
        return steps

    def remove(self, sequences: set[Sequence]) -> None:
        if any(sequence.seat == NO_SEAT for sequence in sequences):
            self.queue = collections.deque(s for s in self.queue if s not in sequences)
        for replica in self.replicas:
            replica.remove(sequences)

    def _is_decoding(self) -> bool:
        return any(sequence.decoding for x in self.replicas for sequence in x.running)

    def _busiest(self, by_replica: list[list[Work]]) -> int:
        return cdiv(max(map(len, by_replica)), self._limits.mesh.cp)

    def _is_sparse(self, work: list[Work]) -> bool:
        return self._limits.is_sparse(max((piece.end for piece in work), default=0))

    def _find_groups(self, work: list[Work], sequences: int, round_rows: int) -> list[Group]:
        if not self._limits.can_share(sequences, round_rows, self._is_sparse(work)):
            return []
        return find_groups(work, self._limits.page_size)

    def _has_prefill_to_come(self) -> bool:
        return bool(self.queue) or any(x.waiting or x.is_mid_prefill for x in self.replicas)

    def _plan_decoding(self) -> _Decoding | None:
        by_replica = [replica.decode_work() if self._decodes else [] for replica in self.replicas]
        if not (sequences := self._busiest(by_replica)):
            return None
        # A burst would hold up the requests that wait.
        bursts = map(Scheduler.longest_burst, self.replicas, by_replica)
        steps = 1 if self._has_prefill_to_come() else min(bursts)
        if steps > 1:
            by_replica = [replica.decode_work(steps) for replica in self.replicas]
        work, rows = list(itertools.chain(*by_replica)), self.round_sizes.next_rows(sequences)
        plain = self._limits.decoding_is_plain(rows, self._is_sparse(work))
        groups = self._find_groups(work, sequences, rows)
        return _Decoding(by_replica, sequences, rows, plain, groups, steps)

    def _can_mix(self, decoding: _Decoding) -> bool:
        """Shared prefixes save more than mixing does, and both at once would need more programs."""
        fits = self._limits.can_mix(decoding.sequences, decoding.round_rows, decoding.plain)
        return self._prefills and fits and not decoding.groups

    def _schedule_decode(self, decoding: _Decoding) -> Step:
        pairs = zip(self.replicas, decoding.by_replica, strict=True)
        by_replica = [replica.schedule_decode(wanted, decoding.steps) for replica, wanted in pairs]
        work = list(itertools.chain(*by_replica))
        rows, groups = decoding.round_rows, decoding.groups
        if by_replica != decoding.by_replica:  # Some were preempted.
            sequences = self._busiest(by_replica)
            sizes = possible_rows(self._limits.round_rows, sequences)
            rows = rows if rows in sizes else sizes[-1]
            groups = groups and self._find_groups(work, sequences, rows)
        self.round_sizes.launched(rows)
        return Step([], work, rows, groups, decoding.steps)

    def _next_stage(self) -> Stage | None:
        """The earliest that a replica could prefill, so that replicas fall into step."""
        if not self._prefills:
            return None
        stages = [stage for replica in self.replicas if (stage := replica.next_stage())]
        return min(stages, key=STAGES.index, default=None)

    def _schedule_prefill(self, stage: Stage, interleave: bool) -> Step:
        brief, rows = interleave and self._is_decoding(), self._limits.step_rows
        work = [piece for x in self.replicas for piece in x.schedule_prefill(stage, 0, rows, brief)]
        self._decodes_due = int(interleave and self._is_decoding())
        return Step(prefill=work)

    def _schedule_mixed(self, decoding: _Decoding, interleave: bool) -> Step | None:
        """Decoding takes its pages and rows first, and prefill fills the rest."""
        step, limits, self._decodes_due = self._schedule_decode(decoding), self._limits, 0
        if not step.decode:
            return None
        if step.round_rows != decoding.round_rows or (stage := self._next_stage()) is None:
            return step
        cp = limits.mesh.cp
        taken = round_up(decoding.sequences * step.round_rows, limits.span_rows(stage))
        wanted = taken + cdiv(max(replica.rows_to_prefill for replica in self.replicas), cp)
        # Another step will decode in any case, so rows that spill over can ride in that one.
        sizes = [rows for rows in limits.mixed_rows(stage, decoding.plain) if rows > taken]
        snug = [rows for rows in sizes if rows <= wanted + _TOLERABLE_PADDING]
        rows = max(snug, default=sizes[0])
        bounds = stage, taken * cp, rows * cp, interleave
        work = [piece for replica in self.replicas for piece in replica.schedule_prefill(*bounds)]
        return dataclasses.replace(step, prefill=work)

    def _distribute(self) -> None:
        """Gives each replica about one step's prefill. The rest waits for whichever frees up."""
        limits, replicas = self._limits, self.replicas
        rows = [sum(map(replica.uncached_rows, replica.waiting)) for replica in replicas]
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
            rows[sequence.replica] += replicas[sequence.replica].uncached_rows(sequence)
