"""The engine's sizes, and the short table of shapes that its steps are compiled for."""

import dataclasses
import math
from typing import Literal

from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.common.arrays import cdiv, round_up
from dsa_jax.sharding.mesh import MeshShape
from dsa_jax.sharding.rows import Layout

# A prefill pads each request to whole spans. 32 rows of 4 heads fill the attention kernel.
SPAN_ROWS = 32
_TILED_SPAN_ROWS = 128  # The scoring rows of 8 tiles then share each read of the index keys.
TRANSFER_CHUNK_TOKENS = 1024

# How a prompt's rows attend: densely at first, then in tiles that share a selection, and at its end
# each with a selection of its own. A step prefills rows of only one stage.
type Stage = Literal["dense", "tiles", "rows"]
STAGES: tuple[Stage, ...] = "dense", "tiles", "rows"

_PREFILL_ROWS = (128, 256, 512, 1024, 2048, 4096, 8192, 16384)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512)
# The rows of a mixed step, which both decodes and prefills. Sparse attention, drafts and states
# each multiply the number of programs, so they get fewer sizes.
_MIXED_ROWS = (256, 512, 768, 1024, 2048, 4096, 8192, 16384)
_FEW_MIXED_ROWS = (512, 2048, 8192)
# The most sequences that a mixed step decodes if each costs time even as padding. With more, a
# decode step is no longer bound by reading the weights, which is what mixing saves.
COSTLY_MIXED_SEQUENCES = 16
# At about this context, a row of Qwen3-8B spends as long in dense attention as in its matmuls.
_FULL_STEP_CONTEXT = 32768


def _pad(size: int, sizes: tuple[int, ...], limit: int) -> int:
    """The first of `sizes` that holds `size`, but no more than `limit`."""
    return min((padded for padded in sizes if size <= padded < limit), default=limit)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Pages and sequences are counted for one replica, and rows for one `cp` rank."""

    max_model_len: int
    page_size: int
    num_pages: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    min_batch: int = 1  # A step is padded to at least this many sequences.
    mesh: MeshShape = MeshShape()  # noqa: RUF009
    cp_layout: Layout = "interleave"
    round_rows: int = 1  # A sequence's most rows in a decode step: 1, or a draft's block.
    burst_steps: int = 1  # The most decode steps that are launched together. See `bursts`.
    single_burst_steps: int = 1  # The same, while only one sequence decodes.
    sparse: SparseConfig | None = None
    has_indexer: bool = False  # A trained indexer selects the keys of every row.
    has_state: bool = False  # Some layer keeps a state for each sequence.
    num_snapshots: int = 0  # Recurrent states that the prefix cache can keep.

    @property
    def state_entries(self) -> int:
        """The first axis of a layer's state: the seats, and then the snapshots."""
        return self.max_num_seqs + self.num_snapshots

    @property
    def step_rows(self) -> int:
        """The most rows that a replica prefills in a step."""
        return self.max_num_batched_tokens * self.mesh.cp

    def brief_step_rows(self, position: int, stage: Stage) -> int:
        """The most rows to prefill from a position on, in a step that decoding has to wait for.

        A row's attention costs more the later it stands, so each doubling of a long context halves
        the rows. That keeps the step's time about level.
        """
        halvings = (position // _FULL_STEP_CONTEXT).bit_length()
        rows = round_up(max(self.max_num_batched_tokens >> halvings, 1), self.span_rows(stage))
        return rows * self.mesh.cp

    def cached_positions(self, max_len: int) -> int:
        """The positions that a sequence of up to `max_len` tokens can write to the cache.

        Its last token is never written, but a draft's last round may run past its end.
        """
        return max_len - 2 + self.round_rows

    def pages_for(self, positions: int) -> int:
        return cdiv(positions, self.page_size)

    def stage(self, position: int, prompt_len: int) -> tuple[Stage, float]:
        """The stage of the prefill row at a position, and the position at which it ends."""
        sparse = self.sparse
        if sparse is None:
            return "dense", math.inf
        tail_start = sparse.tail_start(prompt_len)
        before_tail = tail_start > max(sparse.dense_length, position)
        dense_end = sparse.dense_length if before_tail else sparse.row_dense_length
        # Within top_k, all stages give the same result, and a cut would only add steps.
        if dense_end > max(sparse.top_k, position):
            return "dense", dense_end
        return ("tiles", tail_start) if before_tail else ("rows", math.inf)

    def span_rows(self, stage: Stage) -> int:
        if stage == "tiles":
            return math.gcd(_TILED_SPAN_ROWS, self.max_num_batched_tokens)
        return SPAN_ROWS

    def padded_prefill_rows(self, rows: int) -> int:
        return _pad(rows, _PREFILL_ROWS, self.max_num_batched_tokens)

    def is_sparse(self, context: int, in_tiles: bool = False) -> bool:
        """Whether a row that sees this many positions selects among them."""
        if self.sparse is None:
            return False
        return context > (self.sparse.dense_length if in_tiles else self.sparse.row_dense_length)

    def decoding_is_plain(self, round_rows: int, sparse: bool) -> bool:
        """Whether decoding rows attend densely and keep no state, so that padding costs nothing."""
        return round_rows == 1 and not self.has_state and not sparse

    def can_mix(self, sequences: int, round_rows: int, plain: bool) -> bool:
        """Whether a rank can decode this many sequences in a step that also prefills."""
        rows = round_up(sequences * round_rows, self.span_rows("tiles" if self.sparse else "dense"))
        leaves_room = 2 * rows <= self.max_num_batched_tokens
        return leaves_room and (plain or sequences <= COSTLY_MIXED_SEQUENCES)

    def can_share(self, sequences: int, round_rows: int, sparse: bool) -> bool:
        """Whether a rank that decodes this many sequences can read their common pages once.

        A round's rows already fill the attention kernel, and sparse rows each select their keys.
        """
        selects = sparse or self.has_indexer
        return self.enable_prefix_caching and sequences > 1 and round_rows == 1 and not selects

    def mixed_rows(self, stage: Stage, plain: bool) -> tuple[int, ...]:
        """The sizes of a mixed step, in ascending order. See `decoding_is_plain`."""
        most = self.max_num_batched_tokens
        sizes = _MIXED_ROWS if plain and stage == "dense" else _FEW_MIXED_ROWS
        return *(rows for rows in sizes if rows < most), most

    def padded_batch_size(self, sequences: int) -> int:
        return max(_pad(sequences, _BATCH_SIZES, self.max_num_seqs), self.min_batch)

    def table_width(self, sparse_context: int | None) -> int:
        """The pages in a row of the page table. `sparse_context` is None for a dense step.

        Dense attention costs the same at any width. Selection does not, so it has several.
        """
        widest = self.pages_for(self.cached_positions(self.max_model_len))
        if sparse_context is None or self.sparse is None:
            return widest
        narrowest = self.pages_for(max(4 * self.sparse.top_k, 2 * self.sparse.row_dense_length))
        widths = (narrowest * 4**i for i in range(10))
        # A width near the widest is not worth a program.
        useful = tuple(width for width in widths if width <= 0.75 * widest)
        return _pad(self.pages_for(sparse_context), useful, widest)
