"""Reads a row of scores for top-k, with 16-byte loads at any alignment."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dsa_jax.pallas_kernels.common.mosaic.simt import Operand, State, ThreadBlock, Word
from dsa_jax.pallas_kernels.selection.mosaic.plan import SAMPLES_PER_THREAD, SCORES_PER_THREAD


class Score(NamedTuple):
    """One score in each thread."""

    bits: Word  # Of a float32.
    column: Word
    valid: Word


# A visitor is called for each batch of scores. A source calls it on at least columns [first, last).
type Visitor = Callable[[Sequence[Score]], None]
type Source = Callable[[Visitor, Word, Word], None]


@dataclasses.dataclass
class RowReader:
    """One row's interval in global memory. Columns count from the interval's start."""

    cta: ThreadBlock
    threads: int
    itemsize: int
    address: Word
    length: Word

    @property
    def per_vector(self) -> int:
        """The scores in one 16-byte load."""
        return 16 // self.itemsize

    @property
    def loads_per_step(self) -> int:
        """The 16-byte loads that a thread keeps in flight."""
        return SCORES_PER_THREAD // self.per_vector

    def aligned(self, first: Word, last: Word) -> tuple[Word, Word]:
        """The first 16-byte-aligned column of [first, last), and the whole vectors from there."""
        cta = self.cta
        to_boundary = (0 - cta.low_32_bits(cta.advance(self.address, first, self.itemsize))) & 15
        start = cta.minimum(first + to_boundary // self.itemsize, last)
        return start, (last - start) // self.per_vector

    def prefetch(self, start: Word, vectors: Word, first_vector: Operand) -> None:
        """Prefetches one step's vectors into L2, so that memory works while the CTA does."""
        cta = self.cta
        count = cta.minimum(vectors - first_vector, self.loads_per_step * self.threads)
        pointer = cta.advance(self.address, start + first_vector * self.per_vector, self.itemsize)
        cta.prefetch(pointer, 16 * count, when=(count > 0) & (cta.thread == 0))

    def sample(self) -> list[Score]:
        """Loads a run of adjacent scores in each thread, spread over the whole row."""
        cta = self.cta
        loads = SAMPLES_PER_THREAD // self.per_vector
        first, vectors = self.aligned(cta.word(0), self.length)
        stride = vectors // self.threads
        # Jittered, so that periodic scores do not fool the sample.
        jitter = (((cta.thread * 157) & 255) * (stride // loads)) >> 8
        column = first + (cta.thread * stride + jitter * loads) * self.per_vector
        values = [
            bits for i in range(loads) for bits in self._load_vector(column + i * self.per_vector)
        ]
        return [Score(bits, column, column >= 0) for bits in values]

    def visit(self, visitor: Visitor, first: Word, last: Word) -> None:
        """Streams columns [first, last) through `visitor`."""
        cta = self.cta
        start, vectors = self.aligned(first, last)
        step_vectors = self.loads_per_step * self.threads

        def step(done: Word) -> State:
            self.prefetch(start, vectors, done + step_vectors)
            scores = []
            for i in range(self.loads_per_step):
                vector = done + i * self.threads + cta.thread
                column = start + cta.minimum(vector, vectors - 1) * self.per_vector
                valid = vector < vectors
                values = self._load_vector(column)
                scores += [Score(bits, column + j, valid) for j, bits in enumerate(values)]
            visitor(scores)
            return (done + step_vectors,)

        # The unaligned scores at both ends go one to a thread. Their load overlaps the loop.
        column = first + cta.thread
        column = cta.select(column < start, column, column + vectors * self.per_vector)
        end_score = self.load_one(column, last)
        cta.while_loop(lambda done: done < vectors, step, 0)
        visitor([end_score])

    def load_one(self, column: Word, last: Word) -> Score:
        """The score at `column`, which is valid if that lies before `last`."""
        cta = self.cta
        clamped = cta.minimum(column, self.length - 1)
        [bits] = cta.load_global(cta.advance(self.address, clamped, self.itemsize), self.itemsize)
        return Score(bits << (32 - 8 * self.itemsize), column, column < last)

    def _load_vector(self, column: Word) -> list[Word]:
        """The float32 bits of the scores in the 16 bytes at `column`."""
        words = self.cta.load_global(self.cta.advance(self.address, column, self.itemsize), 16)
        if self.itemsize == 4:
            return words
        return [half for word in words for half in (word << 16, word & -0x10000)]
