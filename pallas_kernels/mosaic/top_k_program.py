"""Exact top-k of one row by one thread block: guess, verify, refine.

A sample gives a threshold, one pass over the row keeps what reaches it, and a radix select over
those survivors finds the k-th score. When the survivors are too few or too many, the same select
runs over the row itself, so a guess costs time and never changes the answer.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.mosaic.simt import Operand, State, ThreadBlock, Word
from dsa_jax.pallas_kernels.mosaic.top_k_plan import (
    BIN_BITS,
    BINS,
    BITMAPS,
    COUNTERS,
    CROSSING,
    SAMPLE_RUN,
    SWEEP,
    WARP_TOTALS,
    TopKPlan,
)

LOWEST_KEY = -(1 << 31)  # NaN's.
MAGNITUDE, INFINITY = 0x7FFFFFFF, 0x7F800000
TIE_SHIFT = 13  # One scan counts both: at most 4096 sure winners below, and ties above.
ATTEMPTS = 2  # Each has a counter, and the recovery has the other two.


class Score(NamedTuple):
    bits: Word  # As float32.
    column: Word
    valid: Word


class Cut(NamedTuple):
    """Keys from `low + 2**shift` up win, and so do `quota` of the `size` from `low` to there."""

    low: Word
    shift: Word
    quota: Word
    size: Word


type Visitor = Callable[[Sequence[Score]], None]
type Source = Callable[[Visitor, Word, Word], None]  # Visits at least columns [first, last).


@dataclasses.dataclass
class RowTopK:
    block: ThreadBlock
    plan: TopKPlan
    k: int
    width: int
    itemsize: int
    row: Word  # The global address of the interval's first score.
    length: Word
    out: Word  # The global address of k int32.
    rank: Word  # Within the cluster. Rank 0 gathers the survivors.

    @property
    def _loads(self) -> int:
        """The 16-byte loads that a thread keeps in flight."""
        return SWEEP * self.itemsize // 16

    def run(self) -> None:
        self.block.branch(self.length <= self.k, self._take_all, self._search)

    def _take_all(self) -> None:
        b = self.block
        for first in range(0, self.k, self.plan.threads):
            i = b.thread + first
            column = b.select(i < self.length, i, -1)
            b.write(b.advance(self.out, i, 4), column, (i < self.k) & (self.rank == 0))

    def _search(self) -> None:
        b = self.block
        b.store(COUNTERS, [0] * 4, when=b.thread == 0)
        self._clear_bitmaps()
        _, _, threshold, kept = b.repeat(
            lambda attempt, wanted, _, kept: (
                (attempt < ATTEMPTS)
                & (wanted > 0)
                & ((kept < self.k) | (kept > self.plan.capacity))
            ),
            self._attempt,
            *(0, self._first_sample_rank(), 0, 0),
        )

        b.branch(
            (kept >= self.k) & (kept <= self.plan.capacity),
            lambda: b.branch(self.rank == 0, lambda: self._refine(threshold, kept)),
            self._recover,
        )

    def _refine(self, threshold: Word, kept: Word) -> None:
        def survivors(visit: Visitor, *_: Word) -> None:
            self._visit_survivors(visit, kept)

        cut = self._narrow(survivors, threshold, self.k)
        self._emit(survivors, cut, 0, self.length, written=0)

    def _recover(self) -> None:
        """Selects over the row itself. Each block of a cluster reads and writes its own share."""
        b, splits, (first, last) = self.block, self.plan.splits, self._share()

        def share(visit: Visitor) -> None:
            self._visit_row(visit, first, last)

        cut = self._narrow(share, LOWEST_KEY, self.k, blocks=splits)
        if splits == 1:
            return self._emit(self._visit_row, cut, first, last, written=0)
        counters = COUNTERS + 4 * ATTEMPTS, COUNTERS + 4 * ATTEMPTS + 4

        def count(scores: Sequence[Score]) -> None:
            sure = ties = b.word(0)
            for score in scores:
                reaches, tied = self._standing(score, cut)
                one = b.select(reaches, 1, 0)
                sure, ties = b.select(tied, sure, sure + one), b.select(tied, ties + one, ties)
            for counter, found in zip(counters, (sure, ties), strict=True):
                b.fetch_add(counter, b.warp_sum(found), when=(b.thread & 31) == 0)

        share(count)
        b.cluster_barrier()
        sure, ties = (self._cluster_sum(counter, self.rank) for counter in counters)
        b.cluster_barrier()
        ties = b.minimum(ties, cut.quota)
        self._emit(self._visit_row, cut._replace(quota=cut.quota - ties), first, last, sure + ties)

    def _cluster_sum(self, counter: Operand, ranks: Operand) -> Word:
        """A counter's sum over the cluster's first `ranks` blocks."""
        b, lane = self.block, self.block.thread & 31
        [count] = b.load(counter, peer=lane & (self.plan.splits - 1))
        return b.warp_sum(b.select(lane < ranks, count, 0))

    # Guess and verify.

    def _first_sample_rank(self) -> Word:
        """The sample's rank to take as the threshold, or 0 if the row is too short to sample."""
        b, size = self.block, self.plan.sample
        # The margin is several standard deviations, even when a run's scores are all alike.
        safe = (self.k + self.k // 4) * size // self.length + 48
        midway = (self.k + self.plan.capacity) // 2 * size // self.length
        wanted = b.maximum(b.minimum(b.minimum(safe, midway), size), 1)
        return b.select(self.length >= size + 2 * SAMPLE_RUN, wanted, 0)

    def _attempt(self, attempt: Word, wanted: Word, _threshold: Word, _kept: Word) -> State:
        b = self.block
        sample = self._sample()
        self._prefetch(*self._aligned(*self._share()), 0)
        low = self._narrow(lambda visit: visit(sample), LOWEST_KEY, wanted, wanted >> 3).low
        kept = self._keep(low, COUNTERS + 4 * attempt)
        floor = b.minimum(2 * wanted, self.plan.sample)
        return attempt + 1, b.select(kept < self.k, floor, wanted >> 1), low, kept

    def _sample(self) -> list[Score]:
        b, per_load = self.block, 16 // self.itemsize
        loads = SAMPLE_RUN // per_load
        first, vectors = self._aligned(b.word(0), self.length)
        stride = vectors // self.plan.threads
        # Jittered, so that periodic scores do not fool the sample.
        jitter = (((b.thread * 157) & 255) * (stride // loads)) >> 8
        column = first + (b.thread * stride + jitter * loads) * per_load
        values = [bits for i in range(loads) for bits in self._read_vector(column + i * per_load)]
        return [Score(bits, column, column >= 0) for bits in values]

    def _keep(self, low: Word, counter: Word) -> Word:
        """Appends the scores from key `low` up to rank 0's survivors, and counts them all."""
        b, plan = self.block, self.plan
        threshold = b.select(low < 0, (0 - low) | LOWEST_KEY, low)
        # NaN's key would turn into -0.0, and let the wrong scores pass.
        threshold = b.select(low == LOWEST_KEY, -1, threshold)

        def append(scores: Sequence[Score]) -> None:
            passed = [s.valid & b.float_at_least(s.bits, threshold) for s in scores]
            count = sum((b.select(flag, 1, 0) for flag in passed), b.word(0))
            index = b.fetch_add(counter, count, when=count > 0)
            at, fits = plan.survivors + 8 * index, index + count <= plan.capacity
            for score, flag in zip(scores, passed, strict=True):
                b.store(at, [score.bits, score.column], when=flag & fits)
                at = b.select(flag, at + 8, at)

        self._visit_row(append, *self._share())
        if plan.splits > 1:
            return self._merge(counter)
        b.barrier()
        return b.load(counter)[0]

    def _share(self) -> tuple[Word, Word]:
        """The columns that this block of the cluster verifies."""
        size = cdiv(self.length, self.plan.splits)
        return self.rank * size, self.block.minimum((self.rank + 1) * size, self.length)

    def _merge(self, counter: Word) -> Word:
        b, plan = self.block, self.plan
        b.cluster_barrier()
        total, before = (self._cluster_sum(counter, ranks) for ranks in (plan.splits, self.rank))
        mine = b.select((self.rank > 0) & (total <= plan.capacity), b.load(counter)[0], 0)

        def send(first: Word) -> State:
            i = first + b.thread
            pair = b.load(plan.survivors + 8 * i, 2)
            b.store(plan.survivors + 8 * (before + i), pair, when=i < mine, peer=0)
            return (first + plan.threads,)

        b.repeat(lambda first: first < mine, send, 0)
        b.cluster_barrier()
        return total

    # Sources of scores.

    def _aligned(self, first: Word, last: Word) -> tuple[Word, Word]:
        """The first column of [first, last) on a 16-byte boundary, and the whole loads from it."""
        b = self.block
        skew = (0 - b.low_bits(b.advance(self.row, first, self.itemsize))) & 15
        start = b.minimum(first + skew // self.itemsize, last)
        return start, (last - start) // (16 // self.itemsize)

    def _read_vector(self, column: Word) -> list[Word]:
        words = self.block.read(self.block.advance(self.row, column, self.itemsize), 16)
        if self.itemsize == 4:
            return words
        return [half for word in words for half in (word << 16, word & -0x10000)]

    def _prefetch(self, start: Word, vectors: Word, first: Operand) -> None:
        """Asks L2 for one sweep's loads, so that memory works while the block does."""
        b = self.block
        count = b.minimum(vectors - first, self._loads * self.plan.threads)
        pointer = b.advance(self.row, start + first * (16 // self.itemsize), self.itemsize)
        b.prefetch(pointer, 16 * count, when=(count > 0) & (b.thread == 0))

    def _visit_row(self, visit: Visitor, first: Word, last: Word) -> None:
        b, plan, per_load = self.block, self.plan, 16 // self.itemsize
        start, vectors = self._aligned(first, last)

        def sweep(done: Word) -> State:
            self._prefetch(start, vectors, done + self._loads * plan.threads)
            scores = []
            for i in range(self._loads):
                vector = done + i * plan.threads + b.thread
                column = start + b.minimum(vector, vectors - 1) * per_load
                valid = vector < vectors
                values = self._read_vector(column)
                scores += [Score(bits, column + j, valid) for j, bits in enumerate(values)]
            visit(scores)
            return (done + self._loads * plan.threads,)

        # The unaligned scores at both ends, one a thread.
        column = first + b.thread
        column = b.select(column < start, column, column + vectors * per_load)
        inside = b.minimum(column, self.length - 1)
        [bits] = b.read(b.advance(self.row, inside, self.itemsize), self.itemsize)
        b.repeat(lambda done: done < vectors, sweep, 0)
        visit([Score(bits << (32 - 8 * self.itemsize), column, column < last)])

    def _visit_survivors(self, visit: Visitor, kept: Word) -> None:
        b, plan = self.block, self.plan

        def sweep(done: Word) -> State:
            i = done + 2 * b.thread
            words = b.load(plan.survivors + 8 * b.minimum(i, plan.capacity - 2), 4)
            visit([Score(words[2 * j], words[2 * j + 1], i + j < kept) for j in range(2)])
            return (done + 2 * plan.threads,)

        b.repeat(lambda done: done < kept, sweep, 0)

    # Refine.

    def _key(self, bits: Word) -> Word:
        """An integer that orders as the score does, with -0.0 as 0.0 and NaN last."""
        b, magnitude = self.block, bits & MAGNITUDE
        return b.select(magnitude > INFINITY, LOWEST_KEY, b.select(bits < 0, 0 - magnitude, bits))

    def _narrow(
        self,
        source: Callable[[Visitor], None],
        low: Operand,
        wanted: Operand,
        excess: Operand = 0,
        blocks: int = 1,
    ) -> Cut:
        """Radix select, until at most `excess` losers share the bin of the `wanted`-th key.

        With several `blocks`, each brings its own source, and all get the same cut.
        """
        b, per_thread = self.block, BINS // self.plan.threads

        def refine(low: Word, shift: Word, quota: Word, _count: Word) -> State:
            finer = b.maximum(shift - BIN_BITS, 0)
            bins = 1 << (shift - finer)

            def tally(scores: Sequence[Score]) -> None:
                for score in scores:
                    digit = b.unsigned_shift(self._key(score.bits) - low, finer)
                    b.increment(BITMAPS + 4 * digit, score.valid & b.unsigned_below(digit, bins))

            source(tally)
            first = BINS - per_thread * (b.thread + 1)  # Thread 0 has the highest bins.
            if blocks == 1:
                b.barrier()
                counts = b.load(BITMAPS + 4 * first, per_thread)
            else:
                b.cluster_barrier()
                peers = [b.load(BITMAPS + 4 * first, per_thread, peer) for peer in range(blocks)]
                counts = [sum(column, b.word(0)) for column in zip(*peers, strict=True)]
                b.cluster_barrier()
            b.store(BITMAPS + 4 * first, [0] * per_thread)
            above, _ = self._scan(sum(counts, b.word(0)))
            for i, count in reversed(list(enumerate(counts))):
                crosses = (above < quota) & (quota <= above + count)
                b.store(CROSSING, [first + i, quota - above, count, 0], when=crosses)
                above = above + count
            b.barrier()
            digit, quota, count, _ = b.load(CROSSING, 4)
            return low + (digit << finer), finer, quota, count

        def crowded(_low: Word, shift: Word, quota: Word, count: Word) -> Word:
            return (shift > 0) & (count - quota > excess)

        return Cut(*b.repeat(crowded, refine, low, 32, wanted, MAGNITUDE))

    def _scan(self, x: Word) -> tuple[Word, Word]:
        """The sum of `x` over earlier threads, and over all. Needs a barrier before the next."""
        b, warps = self.block, self.plan.threads // 32
        lane, warp = b.thread & 31, b.thread >> 5
        running = x
        for step in (1, 2, 4, 8, 16):
            running = running + b.select(lane >= step, b.from_lane(running, lane - step), 0)
        b.store(WARP_TOTALS + 4 * warp, [running], when=lane == 31)
        b.barrier()
        [total] = b.load(WARP_TOTALS + 4 * (lane & (warps - 1)))
        earlier = b.warp_sum(b.select(lane < warp, total, 0))
        return earlier + running - x, b.warp_sum(b.select(lane < warps, total, 0))

    # Write the winners in column order.

    def _clear_bitmaps(self) -> None:
        b, size = self.block, self.plan.survivors - BITMAPS
        for first in range(0, size, 16 * self.plan.threads):
            at = first + 16 * b.thread
            b.store(BITMAPS + at, [0] * 4, when=at < size)
        b.barrier()

    def _standing(self, score: Score, cut: Cut) -> tuple[Word, Word]:
        """Whether a score reaches the cut, and if so, whether it competes for the quota."""
        key = self._key(score.bits)
        tied = self.block.unsigned_shift(key - cut.low, cut.shift) == 0
        return score.valid & (key >= cut.low), tied

    def _emit(self, source: Source, cut: Cut, start: Operand, end: Word, written: Operand) -> None:
        """Writes the winners among columns [start, end), after `written` earlier ones."""
        b, window = self.block, self.plan.window
        sure, tied = BITMAPS, BITMAPS + window // 8

        def one_window(first: Word, written: Word, quota: Word) -> State:
            def mark(scores: Sequence[Score]) -> None:
                for score in scores:
                    (reaches, in_bin), bit = self._standing(score, cut), score.column - first
                    wins = reaches & b.unsigned_below(bit, window)
                    b.set_bits(b.select(in_bin, tied, sure) + 4 * (bit >> 5), 1 << (bit & 31), wins)

            source(mark, first, first + b.minimum(end - first, window))
            b.barrier()
            winners, ties = self._rank_bitmaps(sure, tied, quota)
            b.barrier()
            for base in range(0, self.k, self.plan.threads):
                i = b.thread + base
                column = first + self._find_winner(sure, tied, i)
                b.write(b.advance(self.out, written + i, 4), column, i < winners)
            if self.width > window:
                b.barrier()
                self._clear_bitmaps()
            return first + window, written + winners, quota - ties

        b.repeat(lambda first, *_: first < end, one_window, start, written, cut.quota)

    def _rank_bitmaps(self, sure: int, tied: int, quota: Word) -> tuple[Word, Word]:
        """Adds the first `quota` ties to `sure`, and leaves in `tied` the winners before each word.

        Returns the number of winners, and of ties among them.
        """
        b, count = self.block, self.plan.window // 32 // self.plan.threads
        mine = 4 * count * b.thread
        words, ties = b.load(sure + mine, count), b.load(tied + mine, count)
        pairs = zip(words, ties, strict=True)
        packed = [b.popcount(w) + (b.popcount(t) << TIE_SHIFT) for w, t in pairs]
        before, total = self._scan(sum(packed, b.word(0)))

        def winners(counts: Word) -> Word:
            return (counts & ((1 << TIE_SHIFT) - 1)) + b.minimum(counts >> TIE_SHIFT, quota)

        # The quota runs out inside one word at most.
        starts, split, room = [], b.word(0), b.word(0)
        for i in range(count):
            starts.append(winners(before))
            left = quota - (before >> TIE_SHIFT)
            whole = b.popcount(ties[i]) <= left
            words[i] = words[i] | b.select(whole, ties[i], 0)
            runs_out = b.unsigned_below(left, b.popcount(ties[i]))
            split, room = b.select(runs_out, ties[i], split), b.select(runs_out, left, room)
            ties[i] = b.select(runs_out, -1, 0)
            before = before + packed[i]
        admitted = split & ((1 << self._find_bit(split, room)) - 1)
        b.store(sure + mine, [w | (admitted & t) for w, t in zip(words, ties, strict=True)])
        b.store(tied + mine, starts)
        return winners(total), b.minimum(total >> TIE_SHIFT, quota)

    def _find_winner(self, words: int, starts: int, n: Word) -> Word:
        """The bit with n winners before it. A search, so that clustered winners cost no more."""
        b, at, step = self.block, self.block.word(0), self.plan.window // 16
        while step >= 4:
            at = b.select(b.load(starts + at + step)[0] <= n, at + step, at)
            step //= 2
        return 8 * at + self._find_bit(b.load(words + at)[0], n - b.load(starts + at)[0])

    def _find_bit(self, word: Word, n: Word) -> Word:
        """The position of the set bit that has n set bits below it."""
        b, at = self.block, self.block.word(0)
        for step in (16, 8, 4, 2, 1):
            at = b.select(b.popcount(word & ((1 << (at + step)) - 1)) <= n, at + step, at)
        return at
