"""Sizes the top-k launch and its shared memory, as a pure function of the GPU and the problem."""

import dataclasses

from dsa_jax.pallas_kernels.common.arrays import cdiv, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card

BIN_BITS = 11  # The bits that one pass of the radix select resolves.
BINS = 1 << BIN_BITS
SAMPLES_PER_THREAD = 8  # They are adjacent, so that they load as vectors.
SCORES_PER_THREAD = 16  # In one step over the row. More would not leave registers for two CTAs.
MAX_WINDOW = 1 << 17  # A window's ties must count in 18 bits.
MAX_CLUSTER = 8  # The largest cluster that CUDA calls portable.

# Byte offsets in shared memory. The survivors come last, at `TopKPlan.survivors_offset`.
COUNTERS = 0
CUT_BIN = 16  # Where the thread that finds the k-th key's bin announces it.
WARP_TOTALS = 32
BITMAPS = 160
HISTOGRAM = BITMAPS  # It borrows the bitmaps' memory, and leaves that zero.


@dataclasses.dataclass(frozen=True)
class TopKPlan:
    """The launch parameters. A *survivor* is a score that reaches the guessed threshold."""

    threads: int
    splits: int  # CTAs that share a row, as one cluster.
    capacity: int  # Survivors that shared memory holds.
    window: int  # Columns that the bitmaps cover at a time.

    @property
    def sample_size(self) -> int:
        return SAMPLES_PER_THREAD * self.threads

    @property
    def survivors_offset(self) -> int:
        """The byte offset of the survivors, which are (score, column) pairs of 8 bytes."""
        return BITMAPS + max(self.window // 4, 4 * BINS)

    @property
    def shared_bytes(self) -> int:
        return self.survivors_offset + 8 * self.capacity


def plan_top_k(card: Card, rows: int, width: int, k: int) -> TopKPlan:
    # With an SM for each row, latency counts, so a CTA is as large as it can be. Otherwise two
    # CTAs share an SM, so that one streams its row while the other refines.
    sms_per_row = card.sm_count // rows
    threads, ctas_per_sm = (1024, 1) if sms_per_row else (512, 2)
    max_splits = min(sms_per_row, MAX_CLUSTER, cdiv(width, SCORES_PER_THREAD * threads))
    # A power of two. A cluster of two would not pay for its merge.
    splits = 1 << (max_splits.bit_length() - 1) if max_splits >= 4 else 1
    window = 32 * threads
    while window < min(width, MAX_WINDOW):
        window *= 2
    plan = TopKPlan(threads, splits, capacity=0, window=window)
    available = (card.shared_memory // ctas_per_sm - 1024 - plan.shared_bytes) // 8
    # A long row is sampled thinly, so its guess needs a wider margin. More than that would take
    # memory from L1, which holds the loads in flight.
    wanted = round_up(max(6144, 2 * k + width // 64), threads)
    return dataclasses.replace(plan, capacity=min(wanted, available // threads * threads))
