"""The engine with two meshes. One prefills while the other keeps decoding."""

import contextlib
import dataclasses

import jax

from dsa_jax.engine.engine import Engine
from dsa_jax.engine.handoff.kv_transfer import KVTransfer
from dsa_jax.engine.handoff.plan import Plan, Side
from dsa_jax.engine.replicas import Replicas
from dsa_jax.engine.scheduler import Scheduler
from dsa_jax.engine.sequence import Sequence
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.runtime.runner import Launched, Runner


class SplitEngine(Engine):
    """`runner` and `replicas` decode. The prefix cache is the prefill side's."""

    def __init__(self, runner: Runner, prefill: Runner, tokenizer: Tokenizer | None) -> None:
        self.prefill, self.courier = prefill, KVTransfer(prefill, runner)
        super().__init__(runner, tokenizer)
        self.runners.append(prefill)

    def _forget_steps(self) -> None:
        limits = dataclasses.replace(self.runner.options.limits, enable_prefix_caching=False)
        self.replicas, self._launched = Replicas(limits, prefills=False), None
        self.intake = Replicas(self.prefill.options.limits, decodes=False)
        self._prefilling: Launched | None = None

    def _advance(self) -> None:
        if self._prefilling is not None and (self._launched is None or self._prefilling.is_ready()):
            done, self._prefilling = self._prefilling, None
            self._collect(done, self.prefill)
        # Only between prefill steps, or decoding would wait behind one for its parcel.
        if self._prefilling is None and self._hand_over() and (step := self.intake.next_step()):
            self._prefilling = self.prefill.launch(step, self.intake.foresee)
        super()._advance()
        for scheduler in self.replicas.schedulers:
            # Preempted, and with nothing left to read, they are computed again.
            self.intake.queue.extendleft(reversed(scheduler.waiting))
            scheduler.waiting.clear()

    def _hand_over(self) -> bool:
        """Moves each prefilled sequence. False if one must wait for room, and prefill with it."""
        for sequence in [s for x in self.intake.schedulers for s in x.running if s.decoding]:
            schedulers = self.replicas.schedulers
            roomy = [i for i, x in enumerate(schedulers) if x.has_room(sequence)]
            if not roomy:
                return False
            replica = min(roomy, key=lambda i: len(schedulers[i].running))
            self._move(sequence, replica, schedulers[replica])
        return True

    def _move(self, sequence: Sequence, replica: int, target: Scheduler) -> None:
        length, (seat, pages) = sequence.cached_len, target.take_room(sequence)
        try:
            plan = Plan(
                length,
                Side.holding(self.prefill.options.limits, sequence.replica, sequence.pages, length),
                Side.holding(self.runner.options.limits, replica, pages, length),
            )
            self.courier.carry(plan, (sequence.seat, seat), sequence.token_ids[-1])
        except Exception as error:
            sequence.fail(f"the handoff from prefill to decode failed: {error}")
            target.give_back(seat, pages)
            self._remove([sequence])
            if any(
                x.is_deleted() for x in jax.tree.leaves((self.runner.caches, self.runner.seats))
            ):
                raise _CacheLost from error
            return
        self.intake.remove({sequence})
        sequence.replica = replica
        target.resume(sequence, seat, pages)
        if sequence.penalised:
            self.runner.set_counts(sequence)

    def step(self) -> None:
        # The engine has been rebuilt by then, and recomputes the other requests.
        with contextlib.suppress(_CacheLost):
            super().step()

    def _unschedule(self, sequences: set[Sequence]) -> None:
        self.intake.remove(sequences)
        self.replicas.remove(sequences)


class _CacheLost(Exception):
    """A failed handoff took the donated buffers with it."""
