"""The scheduler against a pretend device, whose cache holds each position's whole prefix."""

import random

import pytest

from dsa_jax import SamplingParams
from dsa_jax.engine.limits import Limits
from dsa_jax.engine.scheduler import Scheduler
from dsa_jax.engine.sequence import Sequence

EOS, PAGE = 0, 16


def next_token(prefix):
    return hash(tuple(prefix)) % 23


@pytest.mark.parametrize("seed", range(40))
def test_every_row_reads_its_own_prefix_and_no_page_leaks(seed):
    rng = random.Random(seed)
    limits = Limits(
        160, PAGE, rng.randint(10, 30), rng.randint(1, 6), 32 * rng.randint(1, 4), seed % 4 > 0
    )
    scheduler, stems = (
        Scheduler(limits),
        [[rng.randint(1, 9) for _ in range(100)] for _ in range(3)],
    )
    prompts = [rng.choice(stems)[: rng.randint(1, 100)] for _ in range(15)]
    sequences = [
        Sequence(p, SamplingParams(), 0, len(p) + rng.randint(1, 60), [EOS], None) for p in prompts
    ]
    scheduler.waiting.extend(sequences)
    cache, seats, unread = {}, {}, []

    def slot(sequence, position):
        return sequence.pages[position // PAGE], position % PAGE

    for _ in range(2000):
        step, rows, emitted = scheduler.next_step(), [], []
        for sequence, start, count, emits in step.work if step else ():
            tokens = seats[sequence.seat] if step.decode else sequence.token_ids[: start + count]
            assert len(tokens) == start + count
            cache |= {slot(sequence, p): tokens[: p + 1] for p in range(start, start + count)}
            rows.append((sequence, tokens, emits))
        for sequence, tokens, emits in rows:
            assert all(cache[slot(sequence, p)] == tokens[: p + 1] for p in range(len(tokens)))
            if emits:
                seats[sequence.seat] = [*tokens, next_token(tokens)]
                emitted.append((sequence, next_token(tokens)))
        for sequence, token in unread:
            if sequence.finish_reason is None:
                sequence.in_flight -= 1
                sequence.append(token, None)
                scheduler.remove({sequence} if sequence.finish_reason else set())
        unread = emitted

    assert scheduler.pool.free == limits.num_pages
    for sequence, tokens in zip(sequences, prompts, strict=True):
        while tokens[-1] != EOS and len(tokens) < sequence.max_len:
            tokens.append(next_token(tokens))
        assert sequence.token_ids == tokens
