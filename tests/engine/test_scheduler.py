"""The schedulers against a pretend device, whose cache holds each position's whole prefix."""

import dataclasses
import random

import pytest

from dsa_jax import SamplingParams, SparseConfig
from dsa_jax.engine.data_parallel import DataParallelScheduler
from dsa_jax.engine.round_sizes import RoundSizes
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.limits import SPAN_ROWS, Limits
from dsa_jax.sharding.mesh import MeshShape

EOS, PAGE = 0, 16


def next_token(prefix):
    return hash(tuple(prefix)) % 23


def prefill_states(step, states):
    """Checks the state that each prefill starts from, and returns those that the step writes."""
    written = {}
    for work in step.prefill:
        sequence, kept = work.sequence, dict(work.snapshots)
        source = sequence.seat if work.state_source is None else work.state_source
        if work.start:
            assert (sequence.replica, source) not in written
            assert states[sequence.replica, source] == sequence.token_ids[: work.start]
        assert all(x == work.end or (x - work.start) % SPAN_ROWS == 0 for x in kept)
        assert not (work.emits and work.end in kept)  # Decoding reads the seat.
        for position, entry in ({work.end: sequence.seat} | kept).items():
            assert (sequence.replica, entry) not in written
            written[sequence.replica, entry] = sequence.token_ids[:position]
    return written


def assert_fits(step, limits):
    assert len({work.sequence for work in step.work}) == len(step.work)
    assert step.repeats == 1 or not step.prefill
    for replica in range(limits.mesh.dp):
        own = [work for work in step.prefill if work.sequence.replica == replica]
        decoding = sum(work.sequence.replica == replica for work in step.decode)
        rows = sum(work.end - work.start for work in own) + decoding * step.round_rows
        assert not own or rows <= limits.step_rows


@pytest.mark.parametrize("seed", range(300))
def test_every_row_reads_its_own_prefix_and_no_page_leaks(seed):
    rng = random.Random(seed)
    sizes = rng.randint(11, rng.choice([13, 30])), rng.randint(1, 6), 32 * rng.randint(1, 4)
    mesh, round_rows = MeshShape(rng.randint(1, 3), rng.randint(1, 2)), rng.choice([1, 2, 16])
    limits = Limits(160, PAGE, *sizes, seed % 4 > 0, mesh=mesh, round_rows=round_rows)
    if limits.enable_prefix_caching and seed % 2:
        limits = dataclasses.replace(limits, num_snapshots=rng.randint(1, 6))
    if seed % 3 == 0:  # A stage then starts in the middle of a span.
        plan = SparseConfig(top_k=32, dense_below=48, method="standard")
        limits = dataclasses.replace(limits, sparse=plan)
    if round_rows == 1:
        steps, single_steps = rng.choice([(1, 1), (1, 4), (3, 3), (8, 8)])
        limits = dataclasses.replace(limits, burst_steps=steps, single_burst_steps=single_steps)
    scheduler, stems = (
        DataParallelScheduler(limits),
        [[rng.randint(1, 9) for _ in range(100)] for _ in range(3)],
    )
    prompts = [rng.choice(stems)[: rng.randint(1, 100)] for _ in range(15)]
    # Some continue another's output, whose pages they may find.
    for prompt in prompts[:5]:
        longer = list(prompt)
        while len(longer) < 100:
            longer.append(next_token(longer) or 1)
        prompts.append(longer)
    sequences = [
        Sequence(p, SamplingParams(), len(p) + rng.randint(1, 60), eos_ids=[EOS]) for p in prompts
    ]
    scheduler.queue.extend(sequences)
    cache, seats, states, unread = {}, {}, {}, []

    def slot(sequence, position):
        return sequence.replica, sequence.pages[position // PAGE], position % PAGE

    for _ in range(2000):
        step, rows, emitted = scheduler.schedule(interleave=seed % 3 == 0), [], []
        if step:
            assert_fits(step, limits)
        if step and limits.num_snapshots:
            states |= prefill_states(step, states)
        for work in step.work if step else ():
            sequence, start, run = work.sequence, work.start, 1
            tokens = sequence.token_ids[: work.end]
            if work in step.decode:
                tokens = list(seats[sequence.replica, sequence.seat])
                start, run = len(tokens) - 1, rng.randint(1, round_rows) * step.repeats
                if len(tokens) >= sequence.max_len:
                    continue  # The host is about to learn that it has ended.
                assert work.start <= start <= work.end - round_rows * step.repeats
                cache |= {slot(sequence, start + i): "rejected" for i in range(round_rows)}
                for _ in range(run - 1):
                    tokens.append(next_token(tokens))
            cache |= {slot(sequence, p): tokens[: p + 1] for p in range(start, len(tokens))}
            rows.append((sequence, tokens, run if work.emits else 0))
        for sequence, tokens, run in rows:
            assert all(cache[slot(sequence, p)] == tokens[: p + 1] for p in range(len(tokens)))
            if run:
                seats[sequence.replica, sequence.seat] = tokens = [*tokens, next_token(tokens)]
                emitted.append((sequence, tokens[-run:], step.repeats))
        for sequence, tokens, repeats in unread:
            sequence.in_flight -= repeats
            for token in tokens:
                if sequence.finish_reason is None:
                    sequence.append(token, None)
            scheduler.remove({sequence} if sequence.finish_reason else set())
        unread = emitted
        if not step and not scheduler.queue and all(s.finish_reason for s in sequences):
            break

    assert all(replica.pool.num_free == limits.num_pages for replica in scheduler.replicas)
    for sequence, tokens in zip(sequences, prompts, strict=True):
        while tokens[-1] != EOS and len(tokens) < sequence.max_len:
            tokens.append(next_token(tokens))
        assert sequence.token_ids == tokens


def rows_beside_streams(streams, interleave, dp=1, **changes):
    """The prefill rows and decoding sequences of each step, until a long prompt is prefilled."""
    limits = Limits(131072, 64, 4096, 64, 8192, False, mesh=MeshShape(dp), **changes)
    scheduler, steps = DataParallelScheduler(limits), []
    scheduler.queue.extend(Sequence([1], SamplingParams(), 1000) for _ in range(streams))
    scheduler.schedule(interleave)
    scheduler.schedule(interleave)
    scheduler.queue.append(long := Sequence([1] * 100_000, SamplingParams(), 100_001))
    while not long.decoding:
        step = scheduler.schedule(interleave)
        steps.append((sum(x.end - x.start for x in step.prefill), len(step.decode)))
    return steps


@pytest.mark.parametrize("dp", [1, 2])
def test_streams_ride_in_each_step_of_a_long_prefill_which_shrinks_with_its_context(dp):
    rows, decoding = zip(*rows_beside_streams(3, True, dp), strict=True)
    assert set(decoding) == {3}
    assert rows[:28] == (8160,) * 5 + (4064,) * 7 + (2016,) * 15 + (512 - 32,)
    assert rows_beside_streams(3, False, dp)[:12] == [(8160, 3)] * 12
    assert rows_beside_streams(0, True, dp) == [(8192, 0)] * 12 + [(1696, 0)]


def test_streams_that_are_too_costly_to_ride_take_turns_with_a_prefill():
    steps = rows_beside_streams(17, True, has_state=True)
    assert steps[::2] == [(rows, 0) for rows in [8192] * 4 + [4096] * 8 + [2048] * 16 + [1696]]
    assert set(steps[1::2]) == {(0, 17)}
    assert rows_beside_streams(17, False, has_state=True) == [(8192, 0)] * 12 + [(1696, 0)]
    assert {decoding for _, decoding in rows_beside_streams(16, False, has_state=True)} == {16}


def test_questions_on_a_long_text_are_prefilled_together_and_then_share_it():
    scheduler = DataParallelScheduler(Limits(40960, 64, 700, 64, 8192, True))
    questions = ([1] * 32768 + [i] * 40 for i in range(64))
    scheduler.queue.extend(Sequence(prompt, SamplingParams(), 33000) for prompt in questions)
    steps = [scheduler.schedule() for _ in range(6)]
    assert [len(step.prefill) for step in steps] == [1, 1, 1, 1, 64, 0]
    assert [(len(members), length) for members, length in steps[-1].groups] == [(64, 32768)]


def sizes_of_rounds(sequences, accepted, steps=300):
    """The rows of each step, when rounds accept this many and are read a step late."""
    policy, chosen = RoundSizes(16), []
    for _ in range(steps):
        chosen.append(policy.next_rows(sequences))
        policy.launched(chosen[-1])
        for rows in chosen[-2:-1]:
            if rows > 1:
                policy.count([min(accepted, rows - 1)] * sequences, rows)
    return chosen


@pytest.mark.parametrize("sequences", [32, 64, 256])
def test_a_large_batch_only_probes_a_draft_that_is_never_accepted(sequences):
    rounds = {i: rows for i, rows in enumerate(sizes_of_rounds(sequences, 0)) if rows > 1}
    assert rounds == {0: 4, 65: 4, 194: 4}


def test_a_round_is_as_long_as_pays():
    assert set(sizes_of_rounds(31, 0)) == {16}
    assert set(sizes_of_rounds(32, 8)[2:]) == {16}
    assert set(sizes_of_rounds(64, 2)[2:]) == {4}
    assert sizes_of_rounds(256, 2).count(1) == 297
