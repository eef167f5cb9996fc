"""Launches scheduled steps on a runner."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from dsa_jax.engine.batches import Placement, build_batch, choose_bucket
from dsa_jax.engine.scheduler import Step
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.compilation import ProgramKey, SamplerBucket
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.step_types import Bucket, Emitted, ForwardOutput
from dsa_jax.sampling.masks import Masks
from dsa_jax.sampling.penalties import count_tokens
from dsa_jax.sampling.settings import Settings


class Launched(NamedTuple):
    """A step's results, which the device may still be computing.

    If `unsampled` is set, `emitted` does not count until `launch_sampler` has replaced it.
    """

    runner: Runner
    placement: Placement
    emitted: Emitted
    hidden: Float[Array, "R E"] | None  # Kept only for prompt logprobs.
    unsampled: tuple[SamplerBucket, ForwardOutput] | None = None

    def is_ready(self) -> bool:
        return self.emitted.tokens.is_ready()  # type: ignore[attr-defined]


def launch(runner: Runner, step: Step, upcoming_steps: Callable[[], list[Step]]) -> Launched:
    """Starts a step without waiting for it.

    If one of its programs is missing, those of the upcoming steps are compiled along with it.
    A mask may depend on tokens of the previous step. The sampler is then left for `launch_sampler`,
    to be called once that step has been read, and while this step's forward pass runs.
    """
    config = runner.config
    bucket = choose_bucket(step, config)
    if not runner.programs.compiled.keys() >= set(_programs_for(step, bucket)):
        compile_steps(runner, [step, *upcoming_steps()])
    batch, placement = build_batch(step, bucket, config.limits)
    output = runner.forward(bucket, batch)

    hidden, emitters = output.hidden if placement.prompt_rows else None, placement.emitters.values()
    if (sampler := _sampler_for(emitters, bucket)) is None:
        return Launched(runner, placement, output.emitted, hidden)
    for sequence in emitters:
        if sequence.has_penalties and not step.is_decode:
            upload_counts(runner, sequence)
    launched = Launched(runner, placement, output.emitted, hidden, (sampler, output))
    if sampler.masked and any(
        s.in_flight > 1 and s.rules and s.rules.reads_output for s in emitters
    ):
        return launched
    return launch_sampler(launched)


def launch_sampler(launched: Launched) -> Launched:
    """Starts the step's sampler, unless it has none or it has been started."""
    if launched.unsampled is None:
        return launched
    (sampler, output), runner = launched.unsampled, launched.runner
    emitters, size = launched.placement.emitters, len(output.emit_seats)
    vocab_size, masks = runner.config.model.vocab_size, None
    by_index = {i: (sequence.params, sequence.stream) for i, sequence in emitters.items()}
    settings = Settings.pack(by_index, size, vocab_size)
    if sampler.masked:
        states = {i: sequence.rules for i, sequence in emitters.items() if sequence.rules}
        proposals = {}
        if sampler.rows > 1 and any(state.reads_output for state in states.values()):
            # This waits for the forward pass, which makes the proposals.
            proposals = dict(enumerate(np.asarray(output.emitted.proposals).tolist()))
        masks = Masks.build(states, proposals, size, sampler.rows, vocab_size)
    emitted = runner.sample(sampler, output, settings, masks)
    return launched._replace(emitted=emitted, unsampled=None)


def compile_steps(runner: Runner, steps: Iterable[Step]) -> None:
    """Compiles all that these steps need, several programs at a time."""
    config = runner.config
    runner.compile(
        key for step in steps for key in _programs_for(step, choose_bucket(step, config))
    )


def programs_for_any_request(buckets: list[Bucket]) -> list[ProgramKey]:
    """All that steps in these buckets can run, whatever their requests' settings are."""
    samplers = [
        SamplerBucket.after(bucket, search, masked)
        for bucket in buckets
        for search, masked in itertools.product((False, True), repeat=2)
    ]
    return [*buckets, *dict.fromkeys(samplers), "set_counts", "prompt_logprobs"]


def upload_counts(runner: Runner, sequence: Sequence) -> None:
    """Tells the device of a newly seated sequence's tokens. The sampler counts later ones."""
    counts = count_tokens(sequence.token_ids, sequence.prompt_len, runner.config.model.vocab_size)
    runner.set_counts(sequence.replica, sequence.seat, counts)


def _sampler_for(emitters: Iterable[Sequence], bucket: Bucket) -> SamplerBucket | None:
    """None if the forward pass's greedy choices will do for all of them."""
    if not (sampled := [sequence for sequence in emitters if sequence.needs_sampler]):
        return None
    search = any(sequence.needs_search for sequence in sampled)
    return SamplerBucket.after(bucket, search, masked=any(sequence.rules for sequence in sampled))


def _programs_for(step: Step, bucket: Bucket) -> list[ProgramKey]:
    keys: list[ProgramKey] = [bucket]
    if sampler := _sampler_for((work.sequence for work in step.work if work.emits), bucket):
        keys.append(sampler)
    if not step.is_decode:
        if any(work.sequence.has_penalties for work in step.work):
            keys.append("set_counts")
        if any(work.sequence.needs_prompt_logprobs for work in step.work):
            keys.append("prompt_logprobs")
    return keys
