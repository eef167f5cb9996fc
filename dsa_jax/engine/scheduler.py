"""Decides a replica's work: continuous batching, chunked prefill, prefix caching and preemption.

It runs one step ahead of the results. That is safe because the device runs steps in order: a page
may be shared as soon as its write is scheduled, and reused as soon as its last reader is.
"""

import collections
import itertools
from typing import NamedTuple

from dsa_jax.engine.pages import PagePool, page_hash
from dsa_jax.engine.sequence import NO_SEAT, Sequence
from dsa_jax.engine.snapshots import SnapshotPool, snapshot_positions
from dsa_jax.pallas_kernels.common.arrays import round_up
from dsa_jax.runtime.limits import SPAN_ROWS, Limits, Stage


class Work(NamedTuple):
    """The positions `[start, end)` of a sequence, to compute in one step.

    Only the device knows where a draft's round starts. Its rows lie somewhere within these.
    """

    sequence: Sequence
    start: int
    end: int
    emits: bool  # It reaches the sequence's newest token, and so yields the next.
    state_source: int | None = None  # The entry that holds its state at `start`, if not its seat.
    snapshots: tuple[tuple[int, int], ...] = ()  # Positions, and the entries that keep their state.


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self._snapshots = SnapshotPool(range(limits.max_num_seqs, limits.state_entries))
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._free_seats = list(range(limits.max_num_seqs))

    def remove(self, sequences: set[Sequence]) -> None:
        """Forgets those of these sequences that it has, and frees their pages."""
        if any(sequence.seat == NO_SEAT for sequence in sequences):
            self.waiting = collections.deque(s for s in self.waiting if s not in sequences)
        for sequence in [s for s in self.running if s in sequences]:
            self._evict(sequence)

    # Prefill

    @property
    def is_mid_prefill(self) -> bool:
        """Only the newest sequence can have been cut short by the end of a step."""
        return bool(self.running) and not self.running[-1].decoding

    def next_stage(self) -> Stage | None:
        """The attention stage of the next prefill rows, or None if no request can be admitted."""
        if not self.is_mid_prefill and not self._admit():
            return None
        newest = self.running[-1]
        return self.limits.stage(newest.cached_len, newest.prompt_len)[0]

    @property
    def rows_to_prefill(self) -> int:
        """An estimate of the rows that could be prefilled now. It assumes that pages are free."""
        newest = [s for s in self.running[-1:] if not s.decoding]
        rows = sum(round_up(s.length - s.cached_len, SPAN_ROWS) for s in newest)
        admitted = itertools.islice(self.waiting, len(self._free_seats))
        return rows + sum(map(self.uncached_rows, admitted))

    def schedule_prefill(self, stage: Stage, taken: int, most_rows: int, brief: bool) -> list[Work]:
        """Fills a step with rows of one stage, oldest request first. Decoding has `taken` rows.

        A `brief` step has fewer rows if some of them have a long context.
        """
        work, rows = [], taken
        while rows < most_rows and self.next_stage() == stage:
            sequence = self.running[-1]
            start = sequence.cached_len
            if brief:
                most_rows = min(
                    most_rows, max(self.limits.brief_step_rows(start, stage), 2 * taken)
                )
                if rows >= most_rows:
                    break
            _, stage_end = self.limits.stage(start, sequence.prompt_len)
            end = int(min(sequence.length, stage_end, start + most_rows - rows))
            span_rows = self.limits.span_rows(stage)
            # A state can be kept only where a span ends, so one inside a span ends the step.
            cuts = [x for x in sequence.snapshots_due if x < end and (x - start) % span_rows]
            end = min(cuts, default=end)
            work.append(self._prefill_work(sequence, end))
            self._advance(sequence, end)
            if cuts:
                break
            rows += round_up(end - start, span_rows)
        self._snapshots.pending.clear()
        return work

    def _prefill_work(self, sequence: Sequence, end: int) -> Work:
        """The sequence's rows up to `end`, with the snapshots that fall due among them."""
        snapshots = {}
        while sequence.snapshots_due and sequence.snapshots_due[0] <= end:
            position = sequence.snapshots_due.pop(0)
            pages = position // self.limits.page_size
            if (entry := self._snapshots.add(self._hashes(sequence, pages)[pages - 1])) is not None:
                snapshots[position] = entry
        source, sequence.state_source = sequence.state_source, snapshots.get(end)
        emits = end == sequence.length
        return Work(sequence, sequence.cached_len, end, emits, source, tuple(snapshots.items()))

    def _admit(self) -> bool:
        """Seats the first waiting sequence, if there is room for all of its tokens."""
        # One that was preempted waits until its last step is read, since its prefill needs that.
        if not self.waiting or not self._free_seats or self.waiting[0].in_flight:
            return False
        sequence = self.waiting[0]
        cached, snapshot = self.cached_pages(sequence), None
        if cached and self.limits.num_snapshots:
            snapshot = self._snapshots.use(sequence.page_hashes[len(cached) - 1])
            if snapshot in self._snapshots.pending:
                return False
        # Found first, since taking pages may evict those that it shares.
        snapshots_due = self._snapshots_due(sequence, len(cached) * self.limits.page_size)
        pages = self.pool.acquire(cached, self.limits.pages_for(sequence.length) - len(cached))
        if pages is None:
            return False
        sequence.pages, sequence.seat = pages, self._free_seats.pop()
        sequence.cached_len = len(cached) * self.limits.page_size
        sequence.published_pages = len(cached)
        sequence.state_source, sequence.snapshots_due = snapshot, snapshots_due
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.cached_len
        self.running.append(self.waiting.popleft())
        return True

    # Decoding

    def decode_work(self, steps: int = 1) -> list[Work]:
        """What `schedule_decode` would return if there were pages for all."""
        work, rows = [], self.limits.round_rows
        for sequence in self.running:
            if sequence.decoding and (length := sequence.length) < sequence.max_len:
                # Each unread step gives it from 1 to `rows` tokens.
                latest_end = len(sequence.token_ids) + (sequence.in_flight + steps) * rows - 1
                end = min(latest_end, self.limits.cached_positions(sequence.max_len))
                work.append(Work(sequence, length - 1, end, emits=True))
        return work

    def longest_burst(self, wanted: list[Work]) -> int:
        """For how many steps all of this `decode_work` can go on without the host."""
        limits, sequences = self.limits, [piece.sequence for piece in wanted]
        steps = limits.single_burst_steps if len(wanted) == 1 else limits.burst_steps
        # A burst must not be what preempts a sequence.
        has_pages = len(wanted) * limits.pages_for(steps) <= self.pool.num_free
        if steps == 1 or not has_pages or any(s.rules and s.rules.reads_output for s in sequences):
            return 1
        return min([steps, *(s.max_len - s.length for s in sequences)])

    def schedule_decode(self, wanted: list[Work], steps: int = 1) -> list[Work]:
        """Those of `decode_work` that pages can be found for."""
        work = []
        for piece in wanted:
            if self._reserve(piece.sequence, piece.end):
                work.append(piece)
                for step in range(1, steps + 1):
                    self._advance(piece.sequence, piece.start + step)
        return work

    def _reserve(self, sequence: Sequence, positions: int) -> bool:
        """Finds pages by preempting the newest sequences. False if this one had to go."""
        while sequence.decoding:
            missing = self.limits.pages_for(positions) - len(sequence.pages)
            if missing <= 0:
                return True
            if (pages := self.pool.acquire([], missing)) is not None:
                sequence.pages += pages
                return True
            self.waiting.appendleft(self.running[-1])
            self._evict(self.running[-1])
            self.preemptions += 1
        return False

    def _advance(self, sequence: Sequence, cached_len: int) -> None:
        """Records that a step will compute the sequence up to this position."""
        sequence.cached_len = cached_len
        if cached_len == sequence.length:
            sequence.in_flight += 1
            sequence.decoding = True
        assert sequence.cached_len <= sequence.length <= sequence.max_len
        self._publish(sequence)

    def _evict(self, sequence: Sequence) -> None:
        if sequence.decoding:  # Its last round may have accepted more than was sure.
            sequence.cached_len = max(sequence.cached_len, len(sequence.token_ids) - 1)
        self._publish(sequence)
        self.running.remove(sequence)
        self.release(sequence.seat, sequence.pages)
        sequence.leave_device()

    # The prefix cache

    def cached_pages(self, sequence: Sequence) -> list[int]:
        """The first pages of a waiting sequence that need not be computed again."""
        pages = self._matching_pages(sequence)
        if self.limits.num_snapshots:
            return pages[: self._snapshots.count_pages(sequence.page_hashes[: len(pages)])]
        return pages

    def uncached_rows(self, sequence: Sequence) -> int:
        """The rows that a waiting sequence would prefill, in whole spans."""
        cached_len = len(self.cached_pages(sequence)) * self.limits.page_size
        return round_up(sequence.length - cached_len, SPAN_ROWS)

    def _snapshots_due(self, sequence: Sequence, start: int) -> list[int]:
        """The positions at which a prefill from `start` should keep its state."""
        if not self.limits.num_snapshots:
            return []
        shared_len = len(self._matching_pages(sequence)) * self.limits.page_size
        positions = snapshot_positions(self.limits, sequence.prompt_len, shared_len)
        return [position for position in positions if position > start]

    def _matching_pages(self, sequence: Sequence) -> list[int]:
        """The pages in the prefix cache that a waiting sequence starts with."""
        if not self.limits.enable_prefix_caching:
            return []
        # Only a computed row gives logits: the last row always needs them, as do prompt logprobs.
        first_needed = sequence.length - 1
        if sequence.needs_prompt_logprobs:
            first_needed = len(sequence.prompt_logprobs) - 1
        count = min(first_needed, len(sequence.token_ids)) // self.limits.page_size
        return self.pool.find(self._hashes(sequence, count)[:count])

    def _publish(self, sequence: Sequence) -> None:
        """Offers the sequence's newly filled pages to the prefix cache."""
        full = min(sequence.cached_len, len(sequence.token_ids)) // self.limits.page_size
        if self.limits.enable_prefix_caching and full > sequence.published_pages:
            hashes = self._hashes(sequence, full)
            for i in range(sequence.published_pages, full):
                self.pool.publish(sequence.pages[i], hashes[i])
            sequence.published_pages = full

    def _hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """The hashes of at least its first `count` pages."""
        hashes, size, sparse = sequence.page_hashes, self.limits.page_size, self.limits.sparse
        tail_start = sparse.tail_start(sequence.prompt_len) if sparse else 0
        while len(hashes) < count:
            start, end = len(hashes) * size, (len(hashes) + 1) * size
            content = sequence.token_ids[start:end]
            if end > tail_start:  # From there on, keys and values depend on where the tail starts.
                content.append(tail_start)
            hashes.append(page_hash(hashes[-1] if hashes else b"", content))
        return hashes

    # Sequences that another mesh has prefilled

    def has_room(self, sequence: Sequence) -> bool:
        """Whether there is a seat, and pages for the sequence and its first decode step."""
        return bool(self._free_seats) and self._pages_to_resume(sequence) <= self.pool.num_free

    def take_room(self, sequence: Sequence) -> tuple[int, list[int]]:
        """The seat and pages that `has_room` found. Pass them to `resume` or `release`."""
        pages = self.pool.acquire([], self._pages_to_resume(sequence))
        assert pages is not None
        return self._free_seats.pop(), pages

    def resume(self, sequence: Sequence, seat: int, pages: list[int]) -> None:
        """Starts decoding a sequence whose cache has been copied into this seat and these pages."""
        sequence.seat, sequence.pages, sequence.decoding = seat, pages, True
        sequence.cached_len = sequence.length - 1
        self.running.append(sequence)

    def release(self, seat: int, pages: list[int]) -> None:
        self.pool.release(pages)
        self._free_seats.append(seat)

    def _pages_to_resume(self, sequence: Sequence) -> int:
        return self.limits.pages_for(self.limits.cached_positions(sequence.length + 1))
