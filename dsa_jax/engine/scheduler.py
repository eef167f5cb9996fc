"""Decides a replica's work: continuous batching, chunked prefill, prefix reuse and preemption.

It runs one step ahead of the results. That is safe because the device runs steps in order: a page
may be shared as soon as its write is scheduled, and reused as soon as its last reader is.
"""

import collections
from typing import NamedTuple

from dsa_jax.engine.pages import PagePool, page_key
from dsa_jax.engine.sequence import Sequence
from dsa_jax.pallas_kernels.common.arrays import round_up
from dsa_jax.runtime.limits import Limits, Stage


class Work(NamedTuple):
    """Positions `[cached_len, end)` of a sequence.

    Only the device knows where a draft's round starts. Its rows lie somewhere within these.
    """

    sequence: Sequence
    cached_len: int
    extend_len: int
    emits: bool  # It reaches the sequence's end, and so yields a token.

    @property
    def end(self) -> int:
        return self.cached_len + self.extend_len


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

    def remove(self, sequences: set[Sequence]) -> None:
        if any(s.seat < 0 for s in sequences):
            self.waiting = collections.deque(s for s in self.waiting if s not in sequences)
        for sequence in [s for s in self.running if s in sequences]:
            self._unseat(sequence)

    def next_stage(self) -> Stage | None:
        """Of the next rows to prefill, if any can be."""
        # Only the newest can have been cut short by the end of a step.
        if (self.running and not self.running[-1].decoding) or self._admit():
            return self.limits.stage(self.running[-1].cached_len, self.running[-1].prompt_len)[0]
        return None

    def prefill(self, stage: Stage) -> list[Work]:
        work, rows = [], self.limits.step_rows
        while rows and self.next_stage() == stage:
            sequence = self.running[-1]
            end = min(
                sequence.length, self.limits.stage(sequence.cached_len, sequence.prompt_len)[1]
            )
            work.append(self._extend(sequence, min(int(end) - sequence.cached_len, rows)))
            rows -= round_up(work[-1].extend_len, self.limits.span_rows(stage))
        return work

    def cached_pages(self, sequence: Sequence) -> list[int]:
        # A row must be computed to give logits: the last always, and those still to be scored.
        owed = len(sequence.prompt_logprobs) if sequence.owes_prompt_logprobs else sequence.length
        count = (owed - 1) // self.limits.page_size
        return self.pool.find(self._keys(sequence, count)[:count])

    def _admit(self) -> bool:
        if not self.waiting or not self._seats:
            return False
        sequence, size = self.waiting[0], self.limits.page_size
        assert not sequence.in_flight
        found = self.cached_pages(sequence)
        pages = self.pool.acquire(found, self.limits.pages_for(sequence.length) - len(found))
        if pages is None:
            return False
        sequence.pages, sequence.seat = pages, self._seats.pop()
        sequence.cached_len, sequence.published_pages = len(found) * size, len(found)
        if sequence.reused_len is None:
            sequence.reused_len = sequence.cached_len
        self.running.append(self.waiting.popleft())
        return True

    def has_room(self, sequence: Sequence) -> bool:
        """For one that was prefilled elsewhere, and its first step."""
        return bool(self._seats) and self._first_pages(sequence) <= self.pool.free

    def take_room(self, sequence: Sequence) -> tuple[int, list[int]]:
        pages = self.pool.acquire([], self._first_pages(sequence))
        assert pages is not None
        return self._seats.pop(), pages

    def _first_pages(self, sequence: Sequence) -> int:
        return self.limits.pages_for(self.limits.reach(sequence.length + 1))

    def give_back(self, seat: int, pages: list[int]) -> None:
        self.pool.release(pages)
        self._seats.append(seat)

    def resume(self, sequence: Sequence, seat: int, pages: list[int]) -> None:
        sequence.seat, sequence.pages, sequence.decoding = seat, pages, True
        sequence.cached_len = sequence.length - 1
        self.running.append(sequence)

    def decode(self) -> list[Work]:
        work, rows = [], self.limits.round_rows
        for sequence in list(self.running):
            # Each unread step emits from 1 to `rows` tokens.
            longest = len(sequence.token_ids) + sequence.in_flight * rows
            end = min(longest - 1 + rows, self.limits.reach(sequence.max_len))
            if sequence.length < sequence.max_len and self._reserve(sequence, end):
                sequence.cached_len = start = sequence.length - 1
                work.append(self._extend(sequence, 1)._replace(extend_len=end - start))
        return work

    def _reserve(self, sequence: Sequence, positions: int) -> bool:
        """Finds pages at the cost of the newest sequences. False if this was one of them."""
        while sequence.decoding:
            missing = max(self.limits.pages_for(positions) - len(sequence.pages), 0)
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
        keys = self._keys(sequence, full) if self.limits.enable_prefix_caching else []
        for i in range(sequence.published_pages, min(full, len(keys))):
            self.pool.publish(sequence.pages[i], keys[i])
        sequence.published_pages = full

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """The keys of at least `count` first pages, or none without prefix caching."""
        keys, size = sequence.page_keys, self.limits.page_size
        while self.limits.enable_prefix_caching and len(keys) < count:
            tokens = sequence.token_ids[len(keys) * size : (len(keys) + 1) * size]
            # From its tail on, a request's keys and values depend on where the tail starts.
            tail = sparse.tail_start(sequence.prompt_len) if (sparse := self.limits.sparse) else 0
            marks = [tail] if (len(keys) + 1) * size > tail else []
            keys.append(page_key(keys[-1] if keys else b"", tokens + marks))
        return keys

    def _unseat(self, sequence: Sequence) -> None:
        if sequence.decoding:  # Its last round may have accepted more than was sure.
            sequence.cached_len = max(sequence.cached_len, len(sequence.token_ids) - 1)
        self._publish(sequence)
        self.running.remove(sequence)
        self.give_back(sequence.seat, sequence.pages)
        sequence.leave_device()
