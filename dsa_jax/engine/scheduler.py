"""Decides each step's work: continuous batching, chunked prefill, prefix reuse and preemption.

It runs one step ahead of the results. That is safe because the device runs steps in order: a page
may be shared as soon as its write is scheduled, and reused as soon as its last reader is.
"""

import collections
from typing import NamedTuple

from dsa_jax.engine.limits import SPAN_ROWS, Limits
from dsa_jax.engine.pages import PagePool, page_key
from dsa_jax.engine.sequence import Sequence
from dsa_jax.pallas_kernels.arrays import round_up


class Work(NamedTuple):
    """Positions `[cached_len, cached_len + extend_len)` of a sequence."""

    sequence: Sequence
    cached_len: int
    extend_len: int
    emits: bool  # It reaches the sequence's end, and so yields a token.


class Step(NamedTuple):
    decode: bool
    work: list[Work]


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._seats = list(range(limits.max_num_seqs))

    def next_step(self) -> Step | None:
        if work := self._prefill():
            return Step(False, work)
        return Step(True, work) if (work := self._decode()) else None

    def remove(self, sequences: set[Sequence]) -> None:
        if any(s.seat < 0 for s in sequences):
            self.waiting = collections.deque(s for s in self.waiting if s not in sequences)
        for sequence in [s for s in self.running if s in sequences]:
            self._unseat(sequence)

    def _prefill(self) -> list[Work]:
        work, rows = [], self.limits.max_num_batched_tokens
        # Only the newest can have been cut short by the end of a step.
        while rows and ((self.running and not self.running[-1].decoding) or self._admit()):
            sequence = self.running[-1]
            work.append(self._extend(sequence, min(sequence.length - sequence.cached_len, rows)))
            rows -= round_up(work[-1].extend_len, SPAN_ROWS)
        return work

    def _admit(self) -> bool:
        if not self.waiting or not self._seats:
            return False
        sequence, size = self.waiting[0], self.limits.page_size
        assert not sequence.in_flight
        # A row must be computed to give logits: the last always, and those still to be scored.
        owed = len(sequence.prompt_logprobs) if sequence.owes_prompt_logprobs else sequence.length
        found = self.pool.find(self._keys(sequence, (owed - 1) // size)[: (owed - 1) // size])
        pages = self.pool.acquire(found, self.limits.pages_for(sequence.length) - len(found))
        if pages is None:
            return False
        sequence.pages, sequence.seat = pages, self._seats.pop()
        sequence.cached_len, sequence.published_pages = len(found) * size, len(found)
        if sequence.reused_len is None:
            sequence.reused_len = sequence.cached_len
        self.running.append(self.waiting.popleft())
        return True

    def _decode(self) -> list[Work]:
        work = []
        for sequence in list(self.running):
            if sequence.length < sequence.max_len and self._reserve(sequence, sequence.length):
                work.append(self._extend(sequence, 1))
        return work

    def _reserve(self, sequence: Sequence, positions: int) -> bool:
        """Finds pages at the cost of the newest sequences. False if this was one of them."""
        while sequence.decoding:
            missing = self.limits.pages_for(positions) - len(sequence.pages)
            if (pages := self.pool.acquire([], missing)) is not None:
                sequence.pages += pages
                return True
            self.waiting.appendleft(self.running[-1])
            self._unseat(self.running[-1])
            self.preemptions += 1
        return False

    def _extend(self, sequence: Sequence, count: int) -> Work:
        work = Work(
            sequence, sequence.cached_len, count, sequence.cached_len + count == sequence.length
        )
        sequence.cached_len += count
        if work.emits:
            sequence.in_flight += 1
            sequence.decoding = True
        assert sequence.cached_len <= sequence.length <= sequence.max_len
        self._publish(sequence)
        return work

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.cached_len, len(sequence.token_ids)) // self.limits.page_size
        keys = self._keys(sequence, full)
        for i in range(sequence.published_pages, min(full, len(keys))):
            self.pool.publish(sequence.pages[i], keys[i])
        sequence.published_pages = full

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """The keys of at least `count` first pages, or none without prefix caching."""
        keys, size = sequence.page_keys, self.limits.page_size
        while self.limits.enable_prefix_caching and len(keys) < count:
            tokens = sequence.token_ids[len(keys) * size : (len(keys) + 1) * size]
            keys.append(page_key(keys[-1] if keys else b"", tokens))
        return keys

    def _unseat(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._seats.append(sequence.seat)
        sequence.leave_device()
