"""How a top-k is launched: a pure function of the card and the problem."""

import dataclasses

from dsa_jax.pallas_kernels.common.arrays import cdiv, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card

BIN_BITS = 11
BINS = 1 << BIN_BITS
SAMPLE_RUN = 8  # Neighbouring scores that one thread samples.
SWEEP = 16  # Scores that a thread holds at a time. More would not leave two blocks their registers.
MAX_WINDOW = 1 << 17  # Ties in a window must count in 18 bits.
MAX_CLUSTER = 8  # The largest that CUDA calls portable.

# Shared memory, as byte offsets. The histogram borrows the bitmaps, and leaves them zero.
COUNTERS, CROSSING, WARP_TOTALS, BITMAPS = 0, 16, 32, 160


@dataclasses.dataclass(frozen=True)
class TopKPlan:
    threads: int
    splits: int  # Thread blocks that share a row, as one cluster.
    capacity: int  # Survivors that shared memory holds.
    window: int  # Columns that the bitmaps cover at a time.

    @property
    def sample(self) -> int:
        return SAMPLE_RUN * self.threads

    @property
    def survivors(self) -> int:
        """The offset of the (score, column) pairs."""
        return BITMAPS + max(self.window // 4, 4 * BINS)

    @property
    def shared_bytes(self) -> int:
        return self.survivors + 8 * self.capacity


def plan_top_k(card: Card, rows: int, width: int, k: int) -> TopKPlan:
    # With an SM to spare for each row, latency counts. Otherwise two blocks share an SM, so that
    # one streams while the other refines.
    spare_sms = card.sm_count // rows
    threads, blocks_per_sm = (1024, 1) if spare_sms else (512, 2)
    most = min(spare_sms, MAX_CLUSTER, cdiv(width, 16 * threads))
    splits = 1 << (most.bit_length() - 1) if most >= 4 else 1  # Two would not pay for the merge.
    window = 32 * threads
    while window < min(width, MAX_WINDOW):
        window *= 2
    plan = TopKPlan(threads, splits, 0, window)
    room = (card.shared_memory // blocks_per_sm - 1024 - plan.shared_bytes) // 8
    # A long row is sampled thinly, so its guess needs a wider margin. More than that
    # would take memory from L1, which holds the loads in flight.
    wanted = round_up(max(6144, 2 * k + width // 64), threads)
    return dataclasses.replace(plan, capacity=min(wanted, room // threads * threads))
