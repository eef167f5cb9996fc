"""The sizes of one mesh of an engine."""

import dataclasses
import functools
import math

from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.pallas_kernels.common.arrays import cdiv
from dsa_jax.sharding.mesh import MeshShape
from dsa_jax.sharding.rows import Layout

# A prefill pads each request to whole spans. 32 rows of 4 heads fill the attention kernel.
SPAN_ROWS = 32
TRANSFER_CHUNK_TOKENS = 1024
MODEST_MODEL_LEN = 32768  # The default `max_model_len` passes this only in memory that is spare.
STATES_TO_ADMIT = 3  # At most: a sequence's own, a snapshot to start from, and one to leave.
LOADS_PER_STEP = 4  # Chunks that come back from the host during one step.
_SAVES_AT_ONCE = 10  # Chunks. They hold what a step of 8,192 rows evicts.
CHUNKS_ON_THEIR_WAY = _SAVES_AT_ONCE + LOADS_PER_STEP + 1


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
    sparse: SparseConfig | None = None
    has_indexer: bool = False  # A trained indexer selects the keys of every row.
    has_state: bool = False  # Some layer keeps a state for each sequence.
    num_snapshots: int = 0  # Recurrent states that the prefix cache can keep.
    state_pages: int = 0  # What a state takes of the pages. With 0, states have their own memory.
    # The host tier, in pages: its size, a snapshot's, and how many move together. No step's
    # program depends on them.
    host_pages: int = dataclasses.field(default=0, repr=False)
    snapshot_pages: int = dataclasses.field(default=0, repr=False)
    chunk_pages: int = dataclasses.field(default=1, repr=False)
    max_loras: int = 0  # Slots for adapters. There are none without `enable_lora`.
    max_lora_rank: int = 0
    # An engine with a prefill mesh has one mesh that only prefills, and one that only decodes.
    prefills: bool = True
    decodes: bool = True

    @property
    def state_entries(self) -> int:
        """The entries of a layer's state: the seats, and then the snapshots."""
        return self.max_num_seqs + self.num_snapshots

    @property
    def group_rows(self) -> int:
        """See `SparseConfig.group_rows`."""
        return self.sparse.group_rows if self.sparse else 1

    @property
    def rank_rows(self) -> int:
        """The most rows that a `cp` rank prefills in a step: whole groups, and at least one."""
        return max(self.max_num_batched_tokens // self.group_rows, 1) * self.group_rows

    @property
    def step_rows(self) -> int:
        """The most rows that a replica prefills in a step."""
        return self.rank_rows * self.mesh.cp

    @property
    def saving_pages(self) -> int:
        """How many may be on their way to the host at a time."""
        return max(_SAVES_AT_ONCE * self.chunk_pages, self.snapshot_pages)

    @property
    def table_width(self) -> int:
        """The pages of the longest sequence."""
        return self.pages_for(self.cached_positions(self.max_model_len))

    def cached_positions(self, max_len: int) -> int:
        """The positions that a sequence of up to `max_len` tokens can write to the cache.

        Its last token is never written, but a draft's last round may run past its end.
        """
        return max_len - 2 + self.round_rows

    def pages_for(self, positions: int) -> int:
        return cdiv(positions, self.page_size)

    def selects(self, context: int) -> bool:
        """Whether a row outside the tiles selects its keys, if it sees this many positions."""
        return context > self._row_dense_length

    @functools.cached_property
    def _row_dense_length(self) -> float:
        """Kept, since each step asks about each of its sequences."""
        return math.inf if self.sparse is None else self.sparse.row_dense_length
