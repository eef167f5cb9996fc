"""Gives a replica's sequences their seats, pages and snapshots, and takes them back.

The host runs a step ahead of the results. That is safe because the device runs steps in order: a
page may be shared as soon as its write is scheduled, and reused as soon as its last reader is.
"""

from dsa_jax.engine.cache.pages import PagePool, page_hash
from dsa_jax.engine.cache.snapshots import SnapshotPool, snapshot_positions
from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.limits import Limits


class CacheManager:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.snapshots = SnapshotPool(range(limits.max_num_seqs, limits.state_entries))
        self._free_seats = list(range(limits.max_num_seqs))

    @property
    def free_seats(self) -> int:
        return len(self._free_seats)

    def match(self, sequence: Sequence) -> list[int]:
        """The first pages of a sequence without a seat that need not be computed again."""
        pages = self._matching_pages(sequence)
        if self.limits.num_snapshots:
            return pages[: self.snapshots.count_pages(self._hashes(sequence, len(pages)))]
        return pages

    def can_allocate(self, sequence: Sequence, positions: int) -> bool:
        cached = self.match(sequence)
        new = self.limits.pages_for(positions) - len(cached)
        return bool(self._free_seats) and self.pool.can_acquire(cached, new)

    def allocate(self, sequence: Sequence, positions: int, reserved: int = 0) -> bool:
        """Gives it a seat and pages for this many positions, if that leaves `reserved` pages free.

        Its first pages may be a cached prefix.
        """
        if not self._free_seats:
            return False
        cached, snapshot, size = self.match(sequence), None, self.limits.page_size
        if cached and self.limits.num_snapshots:
            snapshot = self.snapshots.use(self._hashes(sequence, len(cached))[-1])
            if snapshot in self.snapshots.pending:
                return False
        new = self.limits.pages_for(positions) - len(cached)
        if not self.pool.can_acquire(cached, new + reserved):
            return False
        # Found first, since taking pages may evict those that it shares.
        snapshots_due = self._snapshots_due(sequence, len(cached) * size)
        sequence.pages, sequence.seat = self.pool.acquire(cached, new) or [], self._free_seats.pop()
        sequence.cached_len, sequence.published_pages = len(cached) * size, len(cached)
        sequence.state_source, sequence.snapshots_due = snapshot, snapshots_due
        return True

    def missing_pages(self, sequence: Sequence, positions: int) -> int:
        return max(self.limits.pages_for(positions) - len(sequence.pages), 0)

    def extend(self, sequence: Sequence, positions: int) -> bool:
        """Adds pages up to this many positions, or none if too few are free."""
        missing = self.missing_pages(sequence, positions)
        if missing > self.pool.num_free:
            return False
        if missing:
            sequence.pages += self.pool.acquire([], missing) or []
        return True

    def take_snapshots(self, sequence: Sequence, end: int) -> dict[int, int]:
        """The positions up to `end` at which its prefill keeps the state, each with its entry."""
        entries = {}
        while sequence.snapshots_due and sequence.snapshots_due[0] <= end:
            position = sequence.snapshots_due.pop(0)
            key = self._hashes(sequence, position // self.limits.page_size)[-1]
            if (entry := self.snapshots.add(key)) is not None:
                entries[position] = entry
        return entries

    def publish(self, sequence: Sequence) -> None:
        """Offers the sequence's newly filled pages to the prefix cache."""
        full = min(sequence.cached_len, len(sequence.token_ids)) // self.limits.page_size
        if self.limits.enable_prefix_caching and full > sequence.published_pages:
            hashes = self._hashes(sequence, full)
            for i in range(sequence.published_pages, full):
                self.pool.publish(sequence.pages[i], hashes[i])
            sequence.published_pages = full

    def free(self, sequence: Sequence) -> None:
        self.publish(sequence)
        self.pool.release(sequence.pages)
        self._free_seats.append(sequence.seat)
        sequence.leave_device()

    def _snapshots_due(self, sequence: Sequence, start: int) -> list[int]:
        """The positions at which a prefill from `start` should keep its state."""
        if not self.limits.num_snapshots:
            return []
        shared_len = len(self._matching_pages(sequence)) * self.limits.page_size
        positions = snapshot_positions(self.limits, sequence.prompt_len, shared_len)
        return [position for position in positions if position > start]

    def _matching_pages(self, sequence: Sequence) -> list[int]:
        """The pages in the prefix cache that the sequence starts with."""
        if not self.limits.enable_prefix_caching:
            return []
        # Only a computed row gives logits: the last row always needs them, as do prompt logprobs.
        first_needed = sequence.length - 1
        if sequence.needs_prompt_logprobs:
            first_needed = len(sequence.prompt_logprobs) - 1
        count = min(first_needed, len(sequence.token_ids)) // self.limits.page_size
        return self.pool.find(self._hashes(sequence, count))

    def _hashes(self, sequence: Sequence, count: int) -> list[bytes]:
        """The hashes of its first `count` pages."""
        size, sparse = self.limits.page_size, self.limits.sparse
        hashes = sequence.page_hashes.setdefault(size, [])
        tail_start = sparse.tail_start(sequence.prompt_len) if sparse else 0
        while len(hashes) < count:
            start, end = len(hashes) * size, (len(hashes) + 1) * size
            content = sequence.token_ids[start:end]
            if end > tail_start:  # From there on, keys and values depend on where the tail starts.
                content.append(tail_start)
            hashes.append(page_hash(hashes[-1] if hashes else b"", content))
        return hashes[:count]
