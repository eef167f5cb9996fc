"""The schedulers against a pretend device, whose cache holds each position's whole prefix."""

import dataclasses
import random

import pytest

from dsa_jax import SamplingParams, SparseConfig
from dsa_jax.engine.data_parallel import DataParallelScheduler
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.limits import SPAN_ROWS, Limits
from dsa_jax.sharding.mesh import MeshShape

EOS, PAGE = 0, 16


def next_token(prefix):
    return hash(tuple(prefix)) % 23


def prefill_states(step, states):
    """Checks the state that each prefill starts from, and returns those that the step writes."""
    written = {}
    for work in step.work:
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


@pytest.mark.parametrize("seed", range(300))
def test_every_row_reads_its_own_prefix_and_no_page_leaks(seed):
    rng = random.Random(seed)
    sizes = rng.randint(11, rng.choice([13, 30])), rng.randint(1, 6), 32 * rng.randint(1, 4)
    mesh, round_rows = MeshShape(rng.randint(1, 3), rng.randint(1, 2)), rng.choice([1, 2, 16])
    limits = Limits(160, PAGE, *sizes, seed % 4 > 0, mesh=mesh, round_rows=round_rows)
    if limits.enable_prefix_caching and seed % 2:
        limits = dataclasses.replace(limits, num_snapshots=rng.randint(1, 6))
    if seed % 3 == 0:  # A stage then starts in the middle of a span.
        limits = dataclasses.replace(limits, sparse=SparseConfig(top_k=32, dense_below=48))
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
        if step and not step.is_decode and limits.num_snapshots:
            states |= prefill_states(step, states)
        for work in step.work if step else ():
            sequence, start, run = work.sequence, work.start, 1
            tokens = sequence.token_ids[: work.end]
            if step.is_decode:
                tokens = list(seats[sequence.replica, sequence.seat])
                start, run = len(tokens) - 1, rng.randint(1, round_rows)
                if len(tokens) >= sequence.max_len:
                    continue  # The host is about to learn that it has ended.
                assert work.start <= start <= work.end - round_rows
                cache |= {slot(sequence, start + i): "rejected" for i in range(round_rows)}
                for _ in range(run - 1):
                    tokens.append(next_token(tokens))
            cache |= {slot(sequence, p): tokens[: p + 1] for p in range(start, len(tokens))}
            rows.append((sequence, tokens, run if work.emits else 0))
        for sequence, tokens, run in rows:
            assert all(cache[slot(sequence, p)] == tokens[: p + 1] for p in range(len(tokens)))
            if run:
                seats[sequence.replica, sequence.seat] = tokens = [*tokens, next_token(tokens)]
                emitted.append((sequence, tokens[-run:]))
        for sequence, tokens in unread:
            sequence.in_flight -= 1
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


@pytest.mark.parametrize("dp", [1, 2])
def test_interleaved_decoding_waits_for_one_prefill_step_that_shrinks_with_its_context(dp):
    def schedule(interleave, beside_a_stream):
        """The rows of each step until the long prompt is prefilled, with 0 for a decode step."""
        limits = Limits(131072, 64, 4096, 4, 8192, False, mesh=MeshShape(dp))
        scheduler, rows = DataParallelScheduler(limits), []
        if beside_a_stream:
            scheduler.queue.append(Sequence([1], SamplingParams(), 1000))
            scheduler.schedule(interleave)
            scheduler.schedule(interleave)
        scheduler.queue.append(long := Sequence([1] * 100_000, SamplingParams(), 100_001))
        while not long.decoding:
            step = scheduler.schedule(interleave)
            rows.append(0 if step.is_decode else sum(x.end - x.start for x in step.work))
        return rows

    rows = schedule(interleave=True, beside_a_stream=True)
    assert rows[::2] == [8192] * 4 + [4096] * 8 + [2048] * 16 + [1696] and not any(rows[1::2])
    assert schedule(interleave=True, beside_a_stream=False) == [8192] * 12 + [1696]
    assert schedule(interleave=False, beside_a_stream=True)[-13:] == [8192] * 12 + [1696]
