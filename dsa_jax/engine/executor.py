"""Launches scheduled steps on a runner."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from dsa_jax.engine.batches import Placement, build_batch
from dsa_jax.engine.scheduler import Scheduler
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.step import Step
from dsa_jax.runtime.batch import Emitted, StepOutput
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.seats import SeatChanges
from dsa_jax.sampling.bitmask import Bitmask
from dsa_jax.sampling.masks import Masks
from dsa_jax.sampling.penalties import count_tokens
from dsa_jax.sampling.rule_state import RuleState
from dsa_jax.sampling.settings import Needs, Settings


class Pass(NamedTuple):
    """The results of one forward pass, which the device may still be computing."""

    placement: Placement
    emitted: Emitted


class Launched(NamedTuple):
    """A step's results. A burst has several passes.

    Attributes:
        unsampled: If set, the last pass does not count until `launch_sampler` has replaced it.
        hidden: Kept only for prompt logprobs.
    """

    runner: Runner
    bucket: Bucket
    passes: list[Pass]
    unsampled: StepOutput | None = None
    hidden: Float[Array, "R E"] | None = None

    @property
    def emitted(self) -> list[Emitted]:
        return [emitted for _, emitted in self.passes]

    def is_ready(self) -> bool:
        return self.passes[-1].emitted.tokens.is_ready()  # type: ignore[attr-defined]

    def drop(self, sequence: Sequence) -> None:
        """Gives up the token that the last pass has for a sequence."""
        placement = self.passes[-1].placement
        for emitters in (placement.decoding, placement.prefilled):
            for i in [i for i, own in emitters.items() if own is sequence]:
                del emitters[i]
                sequence.in_flight -= 1


def prepare(runner: Runner, scheduler: Scheduler, interleave: bool = False) -> Step | None:
    """Schedules the next step, if there can be one, and readies the cache for it."""
    step = scheduler.schedule(interleave)
    runner.change_cache(scheduler.take_changes())
    return step


def launch(runner: Runner, step: Step) -> Launched:
    """Starts a step without waiting for it.

    A mask may depend on tokens of the previous step. The sampler is then left for
    `launch_sampler`, to be called once that step has been read and while this one runs.
    """
    bucket, programs = step.bucket, runner.programs
    programs.compile(programs.keys_of(bucket, any(work.sequence.needs for work in step.work)))
    _update_seats(runner, step)
    launched, most_rows = Launched(runner, bucket, []), runner.config.limits.round_rows
    for run, steps in step.runs():
        batch, placement = build_batch(run, runner.config.limits)
        emitters = placement.emitters.values()
        samples = any(sequence.needs for sequence in emitters)
        # Such a sequence takes part only in a burst's last pass.
        waits = samples and any(s.reads_output(s.in_flight * most_rows) for s in emitters)
        for _ in range(steps):
            launched = _with_pass(launched, batch, placement, samples)
            if not waits:
                launched = launch_sampler(launched, {})
    return launched


def _with_pass(
    launched: Launched, batch: Int[np.ndarray, "ranks N"], placement: Placement, samples: bool
) -> Launched:
    """Keeps the logits only for a sampler, so that the next pass gets their memory again.

    XLA holds many temporaries there too. If it moves, most of the step's CUDA graph is rewritten.
    """
    output = launched.runner.step(launched.bucket, batch)
    return launched._replace(
        passes=[*launched.passes, Pass(placement, Emitted(output.tokens))],
        unsampled=output if samples else None,
        hidden=output.hidden if placement.prompt_rows else None,
    )


def proposals_to_follow(launched: Launched) -> dict[RuleState, list[int]]:
    """In a draft's round, those on which masks depend, up to each sequence's length limit."""
    rows, output = launched.bucket.round_rows, launched.unsampled
    if output is None or rows <= 1:
        return {}
    emitters = launched.passes[-1].placement.emitters
    reading = [(i, s, s.rules) for i, s in emitters.items() if s.rules and s.reads_output(rows)]
    if not reading:
        return {}
    # This waits for the forward pass, which makes the proposals.
    found = np.asarray(launched.runner.to_host(output.proposals)).reshape(-1, rows)
    return {state: found[i, 1 : s.max_len - len(s.token_ids)].tolist() for i, s, state in reading}


def launch_sampler(launched: Launched, later_rows: Mapping[RuleState, list[Bitmask]]) -> Launched:
    """Starts the sampler for the step's last pass, unless that has been done or is not needed.

    `later_rows` has the masks that follow from `proposals_to_follow`.
    """
    runner, bucket, (*earlier, (placement, _)), output, _ = launched
    if output is None:
        return launched
    emitted = runner.sample(bucket, output, _masks(launched, len(output.tokens), later_rows))
    if not any(Needs.LOGPROBS in sequence.needs for sequence in placement.emitters.values()):
        emitted = emitted._replace(logprobs=None)  # Each array takes time to copy to the host.
    return launched._replace(passes=[*earlier, Pass(placement, emitted)], unsampled=None)


def _masks(
    launched: Launched, all_rows: int, later_rows: Mapping[RuleState, list[Bitmask]]
) -> Masks | None:
    """A mask and biases for each row, or None if no sequence has any."""
    emitters, rows = launched.passes[-1].placement.emitters, max(launched.bucket.round_rows, 1)
    states = {i: s.rules for i, s in emitters.items() if s.rules and s.rules.changes_logits(rows)}
    if not states:
        return None
    later = {i: later_rows[state] for i, state in states.items() if state in later_rows}
    size, vocab_size = all_rows // rows, launched.runner.config.model.vocab_size
    allowed, biases = Masks.build(states, later, size, rows, vocab_size)
    by_row = jax.tree.map(lambda x: x.repeat(rows, axis=0), biases)
    return Masks(allowed.reshape(size * rows, 1, -1), by_row)


def _tail_start(sequence: Sequence, config: RunnerConfig) -> int:
    """From where on a prefill must compute its rows in full."""
    if config.sparse:
        return config.sparse.tail_start(sequence.prompt_len)
    if config.model.late_layers is None or sequence.needs_prompt_logprobs:
        return 0
    return sequence.first_snapshot or len(sequence.token_ids)


def _update_seats(runner: Runner, step: Step) -> None:
    """Tells the device of the sequences that are new to their seats, and of new pages."""
    limits, vocab_size = runner.config.limits, runner.config.model.vocab_size
    changes = SeatChanges(limits)
    for work in step.work:
        sequence = work.sequence
        if sequence.pages_on_device == len(sequence.pages):
            continue
        place = sequence.replica, sequence.seat
        if not sequence.pages_on_device:
            changes.take_seat(
                *place,
                length=work.start,
                last_token=sequence.token_ids[-1],
                max_len=sequence.max_len,
                tail_start=_tail_start(sequence, runner.config),
                settings=Settings.pack(
                    sequence.params, sequence.needs, sequence.stream, vocab_size
                ),
                adapter_slot=sequence.adapter_slot,
            )
            if sequence.has_penalties:  # The sampler counts its later tokens.
                counts = count_tokens(sequence.token_ids, sequence.prompt_len, vocab_size)
                runner.set_counts(*place, counts)
        changes.add_pages(*place, sequence.pages, sequence.pages_on_device)
        sequence.pages_on_device = len(sequence.pages)
    runner.write_seats(changes)
