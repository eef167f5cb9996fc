"""Launches scheduled steps on a runner."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from dsa_jax.engine.batches import Placement, build_batch
from dsa_jax.engine.step import Step
from dsa_jax.runtime.batch import Emitted, StepOutput
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.seats import SeatChanges
from dsa_jax.sampling.masks import Masks
from dsa_jax.sampling.penalties import count_tokens
from dsa_jax.sampling.settings import Needs, Settings

# While the device runs a step of this size, the host has time to compile ahead.
_LONG_STEP_ROWS = 4096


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

    def is_ready(self) -> bool:
        return self.passes[-1].emitted.tokens.is_ready()  # type: ignore[attr-defined]


def launch(runner: Runner, step: Step) -> Launched:
    """Starts a step without waiting for it.

    A mask may depend on tokens of the previous step. The sampler is then left for
    `launch_sampler`, to be called once that step has been read and while this one runs.
    """
    bucket, programs = step.bucket, runner.programs
    programs.compile(programs.keys_of(bucket, any(work.sequence.needs for work in step.work)))
    _update_seats(runner, step)
    launched = Launched(runner, bucket, [])
    for run, steps in step.runs():
        batch, placement = build_batch(run, runner.config.limits)
        emitters = placement.emitters.values()
        samples = any(sequence.needs for sequence in emitters)
        # Such a sequence takes part only in a burst's last pass.
        waits = samples and any(
            s.in_flight > 1 and s.rules and s.rules.reads_output for s in emitters
        )
        for _ in range(steps):
            output = runner.step(bucket, batch)
            launched.passes.append(Pass(placement, Emitted(output.tokens)))
            hidden = output.hidden if placement.prompt_rows else None
            launched = launched._replace(unsampled=output if samples else None, hidden=hidden)
            if not waits:
                launched = launch_sampler(launched)
    programs.queue.set_spare_time(bucket.rows >= _LONG_STEP_ROWS)
    return launched


def launch_sampler(launched: Launched) -> Launched:
    """Starts the sampler for the step's last pass, unless that has been done or is not needed."""
    runner, bucket, (*earlier, (placement, _)), output, _ = launched
    if output is None:
        return launched
    emitted = runner.sample(bucket, output, _masks(runner, bucket, placement, output))
    if not any(Needs.LOGPROBS in sequence.needs for sequence in placement.emitters.values()):
        emitted = emitted._replace(logprobs=None)  # Each array takes time to copy to the host.
    return launched._replace(passes=[*earlier, Pass(placement, emitted)], unsampled=None)


def _masks(
    runner: Runner, bucket: Bucket, placement: Placement, output: StepOutput
) -> Masks | None:
    """A mask and biases for each row, or None if no sequence has rules."""
    states = {i: sequence.rules for i, sequence in placement.emitters.items() if sequence.rules}
    if not states:
        return None
    rows, proposals = max(bucket.round_rows, 1), {}
    if rows > 1 and any(state.reads_output for state in states.values()):
        # This waits for the forward pass, which makes the proposals.
        on_host = np.asarray(runner.to_host(output.proposals))
        proposals = dict(enumerate(on_host.reshape(-1, rows)[:, 1:].tolist()))
    size, vocab_size = len(output.tokens) // rows, runner.config.model.vocab_size
    allowed, biases = Masks.build(states, proposals, size, rows, vocab_size)
    by_row = jax.tree.map(lambda x: x.repeat(rows, axis=0), biases)
    return Masks(allowed.reshape(size * rows, 1, -1), by_row)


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
                tail_start=limits.sparse.tail_start(sequence.prompt_len) if limits.sparse else 0,
                settings=Settings.pack(
                    sequence.params, sequence.needs, sequence.stream, vocab_size
                ),
            )
            if sequence.has_penalties:  # The sampler counts its later tokens.
                counts = count_tokens(sequence.token_ids, sequence.prompt_len, vocab_size)
                runner.set_counts(*place, counts)
        changes.add_pages(*place, sequence.pages, sequence.pages_on_device)
        sequence.pages_on_device = len(sequence.pages)
    runner.write_seats(changes)
