"""Writes top-k's selected columns in ascending order, without a sort.

Scores above the cut set a bit in the *sure* bitmap, and those in the cut's bin set one in the
*tied* bitmap. Admitting the first ties gives the tie rule, and the n-th set bit is the n-th result.
"""

import dataclasses
from collections.abc import Sequence

from dsa_jax.pallas_kernels.common.mosaic.simt import Operand, State, ThreadBlock, Word
from dsa_jax.pallas_kernels.selection.mosaic.plan import BITMAPS, TopKPlan
from dsa_jax.pallas_kernels.selection.mosaic.radix import Cut, exclusive_scan
from dsa_jax.pallas_kernels.selection.mosaic.reader import Score, Source

# One scan counts both bitmaps: up to 4096 sure columns below this bit, and ties from it up.
_TIE_SHIFT = 13


@dataclasses.dataclass
class ResultWriter:
    """One row's result, k int32 at the global address `out`."""

    cta: ThreadBlock
    plan: TopKPlan
    k: int
    width: int
    out: Word

    def clear_bitmaps(self) -> None:
        cta, size = self.cta, self.plan.survivors_offset - BITMAPS
        for first in range(0, size, 16 * self.plan.threads):
            at = first + 16 * cta.thread
            cta.store_shared(BITMAPS + at, [0] * 4, when=at < size)
        cta.barrier()

    def write(self, source: Source, cut: Cut, start: Operand, end: Word, written: Operand) -> None:
        """Writes the selected columns of [start, end), after `written` earlier results."""
        cta, window = self.cta, self.plan.window
        sure, tied = BITMAPS, BITMAPS + window // 8

        def one_window(first: Word, written: Word, quota: Word) -> State:
            def mark(scores: Sequence[Score]) -> None:
                for score in scores:
                    reaches_cut, in_bin = cut.classify(cta, score)
                    bit = score.column - first
                    marked = reaches_cut & cta.unsigned_below(bit, window)
                    at = cta.select(in_bin, tied, sure) + 4 * (bit >> 5)
                    cta.atomic_or(at, 1 << (bit & 31), marked)

            source(mark, first, first + cta.minimum(end - first, window))
            cta.barrier()
            selected, ties = self._admit_ties(sure, tied, quota)
            cta.barrier()
            for base in range(0, self.k, self.plan.threads):
                i = cta.thread + base
                column = first + self._nth_selected(sure, tied, i)
                cta.store_global(cta.advance(self.out, written + i, 4), column, i < selected)
            if self.width > window:
                cta.barrier()
                self.clear_bitmaps()
            return first + window, written + selected, quota - ties

        cta.while_loop(lambda first, *_: first < end, one_window, start, written, cut.quota)

    def _admit_ties(self, sure: int, tied: int, quota: Word) -> tuple[Word, Word]:
        """Sets the first `quota` ties in `sure`, and overwrites `tied` with its prefix counts.

        Returns the number of selected columns, and the number of ties among them.
        """
        cta = self.cta
        per_thread = self.plan.window // 32 // self.plan.threads
        offset = 4 * per_thread * cta.thread
        words = cta.load_shared(sure + offset, per_thread)
        ties = cta.load_shared(tied + offset, per_thread)
        counts = [
            cta.popcount(word) + (cta.popcount(tie) << _TIE_SHIFT)
            for word, tie in zip(words, ties, strict=True)
        ]
        before, total = exclusive_scan(cta, self.plan.threads, sum(counts, cta.word(0)))

        def selected(both: Word) -> Word:
            return (both & ((1 << _TIE_SHIFT) - 1)) + cta.minimum(both >> _TIE_SHIFT, quota)

        # The quota runs out inside at most one word, so only that word is searched bit by bit.
        prefix_counts, last_word_masks = [], []
        last_word, last_quota = cta.word(0), cta.word(0)
        for i in range(per_thread):
            prefix_counts.append(selected(before))
            remaining = quota - (before >> _TIE_SHIFT)
            all_fit = cta.popcount(ties[i]) <= remaining
            words[i] = words[i] | cta.select(all_fit, ties[i], 0)
            runs_out = cta.unsigned_below(remaining, cta.popcount(ties[i]))
            last_word = cta.select(runs_out, ties[i], last_word)
            last_quota = cta.select(runs_out, remaining, last_quota)
            last_word_masks.append(cta.select(runs_out, -1, 0))
            before = before + counts[i]
        admitted = last_word & ((1 << self._nth_set_bit(last_word, last_quota)) - 1)
        cta.store_shared(
            sure + offset,
            [word | (admitted & mask) for word, mask in zip(words, last_word_masks, strict=True)],
        )
        cta.store_shared(tied + offset, prefix_counts)
        return selected(total), cta.minimum(total >> _TIE_SHIFT, quota)

    def _nth_selected(self, bitmap: int, prefix_counts: int, n: Word) -> Word:
        """The bitmap's n-th set bit, from 0. A binary search, so clustered bits cost no more."""
        cta = self.cta
        at, step = cta.word(0), self.plan.window // 16
        while step >= 4:
            at = cta.select(cta.load_shared(prefix_counts + at + step)[0] <= n, at + step, at)
            step //= 2
        first_bit = 8 * at
        [word] = cta.load_shared(bitmap + at)
        [bits_before] = cta.load_shared(prefix_counts + at)
        return first_bit + self._nth_set_bit(word, n - bits_before)

    def _nth_set_bit(self, word: Word, n: Word) -> Word:
        """The index of the set bit that has n set bits below it."""
        cta = self.cta
        bit = cta.word(0)
        for step in (16, 8, 4, 2, 1):
            bit = cta.select(cta.popcount(word & ((1 << (bit + step)) - 1)) <= n, bit + step, bit)
        return bit
