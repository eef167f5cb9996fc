"""The engine's sizes, and the short table of shapes that its steps are compiled for."""

import dataclasses
import math
from typing import Literal

from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.sharding.mesh import MeshShape
from dsa_jax.sharding.rows import Layout

# A prefill pads each request to whole spans. 32 rows of 4 heads fill the attention kernel.
SPAN_ROWS = 32
TRANSFER_CHUNK_TOKENS = 1024  # That a handoff moves at a time.
_TILED_SPAN_ROWS = 128  # The judges of 8 tiles then share each read of the index keys.

# A prompt's rows pass through these in turn. A prefill step holds only one.
type Stage = Literal["dense", "tiles", "rows"]

_PREFILL_ROWS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)


def _bucket(size: int, buckets: tuple[int, ...], limit: int) -> int:
    return min((b for b in buckets if size <= b < limit), default=limit)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Pages and sequences are a replica's, and rows a `cp` rank's."""

    max_model_len: int
    page_size: int
    num_pages: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    min_batch: int = 1  # Sequences that a step is padded to.
    mesh: MeshShape = MeshShape()  # noqa: RUF009
    cp_layout: Layout = "interleave"
    round_rows: int = 1  # Of a sequence in a decode step: a draft's block, and the most it emits.
    sparse: SparseConfig | None = None

    @property
    def step_rows(self) -> int:
        """Most rows that a replica prefills in a step."""
        return self.max_num_batched_tokens * self.mesh.cp

    def reach(self, max_len: int) -> int:
        """The positions that a sequence can write. Its last round may run past its end."""
        return max_len - 2 + self.round_rows

    def pages_for(self, tokens: int) -> int:
        return cdiv(tokens, self.page_size)

    def stage(self, position: int, prompt_len: int) -> tuple[Stage, float]:
        """How the row at a position attends, and the position at which that changes."""
        if (sparse := self.sparse) is None:
            return "dense", math.inf
        # Within top_k, all stages give the same, and a cut would only add steps.
        if position < sparse.dense_length > sparse.top_k:
            return "dense", sparse.dense_length
        tail = sparse.tail_start(prompt_len)
        return ("tiles", tail) if position < tail > sparse.dense_length else ("rows", math.inf)

    def span_rows(self, stage: Stage) -> int:
        return (
            math.gcd(_TILED_SPAN_ROWS, self.max_num_batched_tokens)
            if stage == "tiles"
            else SPAN_ROWS
        )

    def prefill_rows(self, rows: int) -> int:
        return _bucket(rows, _PREFILL_ROWS, self.max_num_batched_tokens)

    def sequences(self, count: int) -> int:
        return max(_bucket(count, _SEQUENCES, self.max_num_seqs), self.min_batch)

    def table_width(self, selected_from: int | None) -> int:
        """Dense attention costs the same at any width. Selection does not, so it has buckets."""
        widest = self.pages_for(self.reach(self.max_model_len))
        if selected_from is None or self.sparse is None:
            return widest
        narrowest = self.pages_for(max(4 * self.sparse.top_k, 2 * self.sparse.dense_length))
        # A bucket near the widest is not worth a program.
        widths = tuple(w for i in range(10) if 4 * (w := narrowest * 4**i) <= 3 * widest)
        return _bucket(self.pages_for(selected_from), widths, widest)
