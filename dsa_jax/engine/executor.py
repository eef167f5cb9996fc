"""Launches scheduled steps on a runner."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxtyping import Array, Float

from dsa_jax.engine.batches import Placement, build_batch, choose_bucket
from dsa_jax.engine.scheduler import Step
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.compilation import ProgramKey, SamplerBucket
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.step_types import Bucket, Emitted
from dsa_jax.sampling.penalties import count_tokens
from dsa_jax.sampling.settings import Settings


class Launched(NamedTuple):
    """A step's results, which the device may still be computing."""

    runner: Runner
    placement: Placement
    emitted: Emitted
    hidden: Float[Array, "R E"] | None  # Kept only for prompt logprobs.

    def is_ready(self) -> bool:
        return self.emitted.tokens.is_ready()  # type: ignore[attr-defined]


def launch(runner: Runner, step: Step, upcoming_steps: Callable[[], list[Step]]) -> Launched:
    """Starts a step without waiting for it.

    If one of its programs is missing, those of the upcoming steps are compiled along with it.
    """
    config = runner.config
    bucket = choose_bucket(step, config)
    if not runner.programs.compiled.keys() >= set(_programs_for(step, bucket)):
        compile_steps(runner, [step, *upcoming_steps()])
    batch, placement = build_batch(step, bucket, config.limits)
    output = runner.forward(bucket, batch)

    emitted, emitters = output.emitted, placement.emitters
    if sampler := _sampler_for(emitters.values(), bucket):
        for sequence in emitters.values():
            if sequence.has_penalties and not step.is_decode:
                upload_counts(runner, sequence)
        by_index = {i: (sequence.params, sequence.stream) for i, sequence in emitters.items()}
        settings = Settings.pack(by_index, len(output.emit_seats), config.model.vocab_size)
        emitted = runner.sample(sampler, output, settings)
    return Launched(runner, placement, emitted, output.hidden if placement.prompt_rows else None)


def compile_steps(runner: Runner, steps: Iterable[Step]) -> None:
    """Compiles all that these steps need, several programs at a time."""
    config = runner.config
    runner.compile(
        key for step in steps for key in _programs_for(step, choose_bucket(step, config))
    )


def upload_counts(runner: Runner, sequence: Sequence) -> None:
    """Tells the device of a newly seated sequence's tokens. The sampler counts later ones."""
    counts = count_tokens(sequence.token_ids, sequence.prompt_len, runner.config.model.vocab_size)
    runner.set_counts(sequence.replica, sequence.seat, counts)


def _sampler_for(emitters: Iterable[Sequence], bucket: Bucket) -> SamplerBucket | None:
    """None if the forward pass's greedy choices will do for all of them."""
    searches = [sequence.needs_search for sequence in emitters if sequence.needs_sampler]
    return SamplerBucket.after(bucket, any(searches)) if searches else None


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
