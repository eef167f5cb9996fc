"""The engine's sizes, and the short table of shapes that its steps are compiled for."""

import dataclasses

from dsa_jax.pallas_kernels.arrays import cdiv

# A prefill pads each request to whole spans. 32 rows of 4 heads fill the attention kernel.
SPAN_ROWS = 32

_PREFILL_ROWS = (128, 512, 1024, 2048, 4096, 8192, 16384)
_SEQUENCES = (1, 4, 16, 64, 128, 256, 512)


def _bucket(size: int, buckets: tuple[int, ...], limit: int) -> int:
    return min((b for b in buckets if size <= b < limit), default=limit)


@dataclasses.dataclass(frozen=True)
class Limits:
    max_model_len: int
    page_size: int
    num_pages: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    min_batch: int = 1  # Sequences that a step is padded to.

    def pages_for(self, tokens: int) -> int:
        return cdiv(tokens, self.page_size)

    def prefill_spans(self, spans: int) -> int:
        return _bucket(spans * SPAN_ROWS, _PREFILL_ROWS, self.max_num_batched_tokens) // SPAN_ROWS

    def sequences(self, count: int) -> int:
        return max(_bucket(count, _SEQUENCES, self.max_num_seqs), self.min_batch)

    def table_width(self, tokens: int, top_k: int | None) -> int:
        """Dense attention costs the same at any width. Selection does not, so it has buckets."""
        widest = self.pages_for(self.max_model_len)
        if top_k is None:
            return widest
        narrowest = max(top_k // self.page_size, 1)
        return _bucket(self.pages_for(tokens), tuple(narrowest * 4**i for i in range(10)), widest)
