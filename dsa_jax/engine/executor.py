"""Launches scheduled steps on a runner."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float, Int, UInt

from dsa_jax.engine.batches import Placement, build_batch
from dsa_jax.engine.buckets import choose_bucket
from dsa_jax.engine.scheduler import Work
from dsa_jax.engine.sequence import Sequence
from dsa_jax.engine.step import Step
from dsa_jax.runtime.compilation import SAMPLER_EXTRAS, BurstBucket, ProgramKey, SamplerBucket
from dsa_jax.runtime.runner import Runner
from dsa_jax.runtime.runner_config import RunnerConfig
from dsa_jax.runtime.step_types import Bucket, Emitted, SegmentOutput, SegmentShape
from dsa_jax.sampling.masks import Masks
from dsa_jax.sampling.penalties import count_tokens
from dsa_jax.sampling.settings import Settings

# While the device runs a step of this size, the host has time to compile ahead.
_LONG_STEP_ROWS = 4096


class LaunchedSegment(NamedTuple):
    """If `unsampled` is set, `emitted` does not count until `launch_samplers` has replaced it."""

    placement: Placement
    emitted: Emitted
    unsampled: tuple[SamplerBucket, SegmentOutput] | None = None


class Launched(NamedTuple):
    """A step's results, which the device may still be computing. A burst has a segment a step."""

    runner: Runner
    segments: list[LaunchedSegment]
    hidden: Float[Array, "R E"] | None  # Kept only for prompt logprobs.

    @property
    def prompt_rows(self) -> list[tuple[Work, Int[np.ndarray, " rows"]]]:
        return [rows for segment in self.segments for rows in segment.placement.prompt_rows]

    def is_ready(self) -> bool:
        return self.segments[-1].emitted.tokens.is_ready()  # type: ignore[attr-defined]


def launch(runner: Runner, step: Step, upcoming_steps: Callable[[], list[Step]]) -> Launched:
    """Starts a step without waiting for it.

    If one of its programs is missing, those of the upcoming steps are compiled too.
    A mask may depend on tokens of the previous step. Its sampler is then left for
    `launch_samplers`, to be called once that step has been read and while this forward pass runs.
    """
    config = runner.config
    bucket = choose_bucket(step, config)
    if not runner.programs.compiled.keys() >= set(needed := _programs_for(step, bucket, config)):
        runner.programs.compile(needed, later=_programs_of(upcoming_steps(), config))
    batch, placements = build_batch(step, bucket, config.limits)
    if isinstance(key := needed[0], BurstBucket):
        return _launch_burst(runner, key, batch, placements[0])
    segments = []
    for _ in range(step.repeats):  # One batch serves all, since decoding goes on from its seats.
        output = runner.forward(bucket, batch)
        for work in step.prefill:
            if work.emits and work.sequence.has_penalties:
                upload_counts(runner, work.sequence)
        for shape, placement, own in zip(bucket.segments, placements, output.segments, strict=True):
            emitters = placement.emitters.values()
            sampler = _sampler_for(emitters, shape)
            segment = LaunchedSegment(placement, own.emitted, sampler and (sampler, own))
            waits = any(s.in_flight > 1 and s.rules and s.rules.reads_output for s in emitters)
            segments.append(segment if waits else _launch_sampler(runner, segment))
    is_long = bucket.prefill is not None and bucket.prefill.rows >= _LONG_STEP_ROWS
    runner.programs.queue.set_spare_time(is_long)
    return Launched(runner, segments, output.hidden if placements[0].prompt_rows else None)


def _launch_burst(
    runner: Runner, key: BurstBucket, batch: Int[np.ndarray, "ranks N"], placement: Placement
) -> Launched:
    size = key.bucket.segments[0].emitters
    settings = None if key.search is None else _pack_settings(runner, placement, size)
    steps = runner.burst(key, batch, settings)
    runner.programs.queue.set_spare_time(False)
    return Launched(runner, [LaunchedSegment(placement, emitted) for emitted in steps], None)


def _pack_settings(runner: Runner, placement: Placement, size: int) -> UInt[np.ndarray, "B words"]:
    by_index = {i: (sequence.params, sequence.stream) for i, sequence in placement.emitters.items()}
    return Settings.pack(by_index, size, runner.config.model.vocab_size)


def launch_samplers(launched: Launched) -> Launched:
    """Starts those of the step's samplers that have not been started."""
    return launched._replace(
        segments=[_launch_sampler(launched.runner, segment) for segment in launched.segments]
    )


def _launch_sampler(runner: Runner, segment: LaunchedSegment) -> LaunchedSegment:
    if segment.unsampled is None:
        return segment
    sampler, output = segment.unsampled
    emitters, size = segment.placement.emitters, len(output.emit_seats)
    vocab_size, masks = runner.config.model.vocab_size, None
    settings = _pack_settings(runner, segment.placement, size)
    if sampler.extras == "masks":
        states = {i: sequence.rules for i, sequence in emitters.items() if sequence.rules}
        proposals = {}
        if sampler.rows > 1 and any(state.reads_output for state in states.values()):
            # This waits for the forward pass, which makes the proposals.
            on_host = runner.to_host(output.emitted.proposals)
            proposals = dict(enumerate(np.asarray(on_host).tolist()))
        masks = Masks.build(states, proposals, size, sampler.rows, vocab_size)
    emitted = runner.sample(sampler, output, settings, masks)
    if all(sequence.params.logprobs is None for sequence in emitters.values()):
        emitted = emitted._replace(logprobs=None)  # Each array takes time to copy to the host.
    return LaunchedSegment(segment.placement, emitted)


def compile_steps(runner: Runner, steps: Iterable[Step]) -> None:
    """Compiles all that these steps need, several programs at a time."""
    runner.programs.compile(_programs_of(steps, runner.config))


def programs_for_any_request(buckets: list[Bucket], config: RunnerConfig) -> list[ProgramKey]:
    """All that steps in these buckets can run, whatever their requests' settings are."""
    samplers = [
        SamplerBucket.after(shape, search, extras)
        for bucket in buckets
        for shape in bucket.segments
        for search, extras in itertools.product((False, True), SAMPLER_EXTRAS)
    ]
    bursts = [
        BurstBucket(bucket, config.limits.single_burst_steps, search)
        for bucket in buckets
        for search in (None, False, True)
        if _has_burst_programs(bucket, config)
    ]
    return [*buckets, *bursts, *dict.fromkeys(samplers), "set_counts", "prompt_logprobs"]


def upload_counts(runner: Runner, sequence: Sequence) -> None:
    """Tells the device of a newly seated sequence's tokens. The sampler counts later ones."""
    counts = count_tokens(sequence.token_ids, sequence.prompt_len, runner.config.model.vocab_size)
    runner.set_counts(sequence.replica, sequence.seat, counts)


def _sampler_for(emitters: Iterable[Sequence], shape: SegmentShape) -> SamplerBucket | None:
    """None if the forward pass's greedy choices will do for all of them."""
    if not (sampled := [sequence for sequence in emitters if sequence.needs_sampler]):
        return None
    search = any(sequence.needs_search for sequence in sampled)
    if any(sequence.rules for sequence in sampled):
        return SamplerBucket.after(shape, search, "masks")
    if any(s.has_penalties or s.params.logprobs is not None for s in sampled):
        return SamplerBucket.after(shape, search, "penalties and logprobs")
    return SamplerBucket.after(shape, search, "none")


def _programs_of(steps: Iterable[Step], config: RunnerConfig) -> list[ProgramKey]:
    return [key for x in steps for key in _programs_for(x, choose_bucket(x, config), config)]


def _has_burst_programs(bucket: Bucket, config: RunnerConfig) -> bool:
    """Only the smallest batch has them, where the host lags most, to keep the programs few."""
    is_smallest = bucket.prefill is None and bucket.segments[0].spans == config.limits.min_batch
    return is_smallest and config.is_on_one_device and config.limits.single_burst_steps > 1


def _programs_for(step: Step, bucket: Bucket, config: RunnerConfig) -> list[ProgramKey]:
    if step.repeats == config.limits.single_burst_steps and _has_burst_programs(bucket, config):
        sampler = _sampler_for((work.sequence for work in step.decode), bucket.segments[0])
        if sampler is None or sampler.extras == "none":
            return [BurstBucket(bucket, step.repeats, sampler and sampler.search)]
    keys: list[ProgramKey] = [bucket]
    for segment, shape in zip(step.segments, bucket.segments, strict=True):
        if sampler := _sampler_for((work.sequence for work in segment if work.emits), shape):
            keys.append(sampler)
    if any(work.sequence.has_penalties for work in step.prefill):
        keys.append("set_counts")
    if any(work.sequence.needs_prompt_logprobs for work in step.prefill):
        keys.append("prompt_logprobs")
    return keys
