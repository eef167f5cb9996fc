"""Exact top-k of one row: guess a threshold, verify it, and refine it.

A sample of the row gives a threshold. One pass over the row keeps the scores that reach it, the
*survivors*, in shared memory, and a radix select over them finds the k-th score. If the survivors
are too few or too many, the same select runs over the row itself. So a bad guess costs time, and
never changes the answer.

If too many scores equal the threshold, only those above it survive the pass. The row's first ties
then fill the survivors up to k.
"""

import dataclasses
from collections.abc import Sequence

from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.pallas_kernels.common.mosaic.simt import Operand, State, ThreadBlock, Word
from dsa_jax.pallas_kernels.selection.mosaic.plan import COUNTERS, SAMPLES_PER_THREAD, TopKPlan
from dsa_jax.pallas_kernels.selection.mosaic.radix import (
    INFINITY_BITS,
    LOWEST_KEY,
    exclusive_scan,
    ordered_key,
    radix_select,
)
from dsa_jax.pallas_kernels.selection.mosaic.reader import RowReader, Score, Visitor
from dsa_jax.pallas_kernels.selection.mosaic.writer import ResultWriter

_MAX_GUESSES = 2  # Of the four counters, each guess has one, and the full select has the other two.
_TIES_PER_THREAD = 8  # The adjacent columns that a thread searches for ties in one step.


@dataclasses.dataclass
class RowTopK:
    """Emits the program of one CTA."""

    cta: ThreadBlock
    plan: TopKPlan
    k: int
    width: int
    itemsize: int
    row: Word  # The global address of the interval's first score.
    length: Word
    out: Word  # The global address of k int32.
    rank: Word  # This CTA's rank in its cluster. Rank 0 collects the survivors.

    def __post_init__(self) -> None:
        self.reader = RowReader(self.cta, self.plan.threads, self.itemsize, self.row, self.length)
        self.writer = ResultWriter(self.cta, self.plan, self.k, self.width, self.out)

    def run(self) -> None:
        self.cta.if_else(self.length <= self.k, self._take_all, self._search)

    def _take_all(self) -> None:
        cta = self.cta
        for first in range(0, self.k, self.plan.threads):
            i = cta.thread + first
            column = cta.select(i < self.length, i, -1)
            cta.store_global(cta.advance(self.out, i, 4), column, (i < self.k) & (self.rank == 0))

    def _search(self) -> None:
        cta, capacity = self.cta, self.plan.capacity
        cta.store_shared(COUNTERS, [0] * 4, when=cta.thread == 0)
        self.writer.clear_bitmaps()

        def needs_guess(guesses: Word, sample_rank: Word, _threshold: Word, kept: Word) -> Word:
            may_guess = (guesses < _MAX_GUESSES) & (sample_rank > 0)
            return may_guess & ((kept < self.k) | (kept > capacity))

        initial = 0, self._first_sample_rank(), 0, 0
        _, _, threshold, kept = cta.while_loop(needs_guess, self._guess_and_verify, *initial)
        cta.if_else(
            (kept >= self.k) & (kept <= capacity),
            lambda: cta.if_else(self.rank == 0, lambda: self._select_survivors(threshold, kept)),
            self._select_from_row,
        )

    def _first_sample_rank(self) -> Word:
        """The rank in the sample to take as the threshold, or 0 for a row too short to sample."""
        cta, size = self.cta, self.plan.sample_size
        # The margin is several standard deviations, even when a thread's samples are all alike.
        with_margin = self._rank_in_sample(self.k + self.k // 4) + 48
        midway = self._rank_in_sample((self.k + self.plan.capacity) // 2)
        sample_rank = cta.maximum(cta.minimum(cta.minimum(with_margin, midway), size), 1)
        return cta.select(self.length >= size + 2 * SAMPLES_PER_THREAD, sample_rank, 0)

    def _rank_in_sample(self, rank_in_row: int) -> Word:
        return rank_in_row * self.plan.sample_size // self.length

    def _guess_and_verify(
        self, guesses: Word, sample_rank: Word, _threshold: Word, _kept: Word
    ) -> State:
        """Makes one guess and keeps its survivors. The next guess doubles or halves the rank."""
        cta = self.cta
        sample = self.reader.sample()
        self.reader.prefetch(*self.reader.aligned(*self._own_columns()), 0)
        cut = radix_select(
            cta,
            self.plan.threads,
            lambda visitor: visitor(sample),
            LOWEST_KEY,
            sample_rank,
            tolerance=sample_rank >> 3,
        )
        threshold, reaching = cut.low, sample_rank - cut.quota + cut.size
        midway = self._rank_in_sample((self.k + self.plan.capacity) // 2)
        crowded = (cut.shift == 0) & (reaching > midway)
        kept = self._keep_survivors(threshold + cta.select(crowded, 1, 0), COUNTERS + 4 * guesses)
        kept = self._add_first_ties(threshold, kept, cta.select(crowded, self.length, 0))
        doubled = cta.minimum(2 * sample_rank, self.plan.sample_size)
        return guesses + 1, cta.select(kept < self.k, doubled, sample_rank >> 1), threshold, kept

    def _own_columns(self) -> tuple[Word, Word]:
        """The range of columns that this CTA of the cluster reads."""
        size = cdiv(self.length, self.plan.splits)
        return self.rank * size, self.cta.minimum((self.rank + 1) * size, self.length)

    def _keep_survivors(self, low: Word, counter: Word) -> Word:
        """Collects the scores whose key is at least `low` in rank 0, and returns their count."""
        cta, plan = self.cta, self.plan
        # As float bits, so that the pass over the row needs no keys. NaN never survives it.
        low = cta.maximum(low, -INFINITY_BITS)
        threshold = cta.select(low < 0, (0 - low) | LOWEST_KEY, low)

        def append(scores: Sequence[Score]) -> None:
            survives = [s.valid & cta.float_at_least(s.bits, threshold) for s in scores]
            count = sum((cta.select(flag, 1, 0) for flag in survives), cta.word(0))
            index = cta.atomic_add(counter, count, when=count > 0)
            at = plan.survivors_offset + 8 * index
            fits = index + count <= plan.capacity
            for score, flag in zip(scores, survives, strict=True):
                cta.store_shared(at, [score.bits, score.column], when=flag & fits)
                at = cta.select(flag, at + 8, at)

        self.reader.visit(append, *self._own_columns())
        if plan.splits > 1:
            return self._send_to_rank_zero(counter)
        cta.barrier()
        return cta.load_shared(counter)[0]

    def _add_first_ties(self, key: Word, kept: Word, end: Word) -> Word:
        """Appends the first scores before `end` that have this key, until there are k survivors.

        Returns their new count. Every CTA of a cluster searches alike, and so finds the same one.
        """
        cta, plan = self.cta, self.plan

        def step(first: Word, kept: Word) -> State:
            column = first + _TIES_PER_THREAD * cta.thread
            scores = [self.reader.load_one(column + i, end) for i in range(_TIES_PER_THREAD)]
            ties = [score.valid & (ordered_key(cta, score.bits) == key) for score in scores]
            count = sum((cta.select(tie, 1, 0) for tie in ties), cta.word(0))
            before, found = exclusive_scan(cta, plan.threads, count)
            index = kept + before
            for score, tie in zip(scores, ties, strict=True):
                at = plan.survivors_offset + 8 * index
                cta.store_shared(at, [score.bits, score.column], when=tie & (index < self.k))
                index = cta.select(tie, index + 1, index)
            cta.barrier()
            return first + _TIES_PER_THREAD * plan.threads, cta.minimum(kept + found, self.k)

        return cta.while_loop(lambda first, kept: (first < end) & (kept < self.k), step, 0, kept)[1]

    def _send_to_rank_zero(self, counter: Word) -> Word:
        """Appends every CTA's survivors to rank 0's if they fit, and returns their total count."""
        cta, plan = self.cta, self.plan
        cta.cluster_barrier()
        total = self._cluster_sum(counter, plan.splits)
        before = self._cluster_sum(counter, self.rank)
        sends = (self.rank > 0) & (total <= plan.capacity)
        count = cta.select(sends, cta.load_shared(counter)[0], 0)

        def send(first: Word) -> State:
            i = first + cta.thread
            pair = cta.load_shared(plan.survivors_offset + 8 * i, 2)
            cta.store_shared(plan.survivors_offset + 8 * (before + i), pair, when=i < count, peer=0)
            return (first + plan.threads,)

        cta.while_loop(lambda first: first < count, send, 0)
        cta.cluster_barrier()
        return total

    def _cluster_sum(self, counter: Operand, ranks: Operand) -> Word:
        """The sum of a counter over the cluster's first `ranks` CTAs."""
        cta = self.cta
        lane = cta.thread & 31
        [count] = cta.load_shared(counter, peer=lane & (self.plan.splits - 1))
        return cta.warp_sum(cta.select(lane < ranks, count, 0))

    def _select_survivors(self, threshold: Word, kept: Word) -> None:
        """The fast path: selects among the `kept` survivors in shared memory."""
        cta, plan = self.cta, self.plan

        def survivors(visitor: Visitor, *_column_range: Word) -> None:
            def step(done: Word) -> State:
                i = done + 2 * cta.thread
                at = plan.survivors_offset + 8 * cta.minimum(i, plan.capacity - 2)
                words = cta.load_shared(at, 4)
                visitor([Score(words[2 * j], words[2 * j + 1], i + j < kept) for j in range(2)])
                return (done + 2 * plan.threads,)

            cta.while_loop(lambda done: done < kept, step, 0)

        cut = radix_select(cta, plan.threads, survivors, threshold, self.k)
        self.writer.write(survivors, cut, 0, self.length, written=0)

    def _select_from_row(self) -> None:
        """The slow path: selects over the row itself. Each CTA reads and writes its own columns."""
        cta, plan = self.cta, self.plan
        first, last = self._own_columns()

        def own_scores(visitor: Visitor) -> None:
            self.reader.visit(visitor, first, last)

        cut = radix_select(cta, plan.threads, own_scores, LOWEST_KEY, self.k, ctas=plan.splits)
        if plan.splits == 1:
            self.writer.write(self.reader.visit, cut, first, last, written=0)
            return

        # A CTA's results follow those of lower ranks, which also use up the quota of ties first.
        counters = COUNTERS + 4 * _MAX_GUESSES, COUNTERS + 4 * _MAX_GUESSES + 4

        def count(scores: Sequence[Score]) -> None:
            sure = ties = cta.word(0)
            for score in scores:
                reaches_cut, in_bin = cut.classify(cta, score)
                one = cta.select(reaches_cut, 1, 0)
                sure = cta.select(in_bin, sure, sure + one)
                ties = cta.select(in_bin, ties + one, ties)
            for counter, found in zip(counters, (sure, ties), strict=True):
                cta.atomic_add(counter, cta.warp_sum(found), when=(cta.thread & 31) == 0)

        own_scores(count)
        cta.cluster_barrier()
        sure_before, ties_before = (self._cluster_sum(counter, self.rank) for counter in counters)
        cta.cluster_barrier()
        ties_before = cta.minimum(ties_before, cut.quota)
        own_cut = cut._replace(quota=cut.quota - ties_before)
        self.writer.write(self.reader.visit, own_cut, first, last, sure_before + ties_before)
