"""Chooses the matmul kernel and its launch, as a pure function of the GPU and the shape."""

import dataclasses
import math

import jax

from dsa_jax.pallas_kernels.common.arrays import cdiv, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.launch import WGMMA_ROWS
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE, MatmulArgs

FOUR_BIT_JOB = 128, 256  # The rows and channels that a CTA of the four-bit GEMM takes at a time.
_MAX_STREAMING_ROWS = 64  # In one CTA.
_TOO_FEW_FOR_GEMM = 32  # Rows.
_SHORTEST_SPLIT = 4096  # Of the GEMM's inputs. Shorter ones gain less than adding them up costs.
# A GEMM job's relative time, by its consumers and groups. Larger ones keep the tensor cores busier.
_JOB_TIMES = {(2, 1): 1, (3, 1): 1.3, (2, 2): 1.85}
_WITH_ROUNDING = 1.065  # Of a gated GEMM's time, when another kernel rounds its result.
_MAX_CLUSTER = 8  # The largest cluster that CUDA calls portable.
# Shared memory for barriers and alignment, and in the GEMM for its results too.
_CTA_OTHER_BYTES, _GEMM_OTHER_BYTES = 3 << 10, 21 << 10


@dataclasses.dataclass(frozen=True)
class StreamingPlan:
    """A launch of the streaming kernel, in which a CTA has 64 output channels."""

    rows: int  # Of x, in one CTA.
    splits: int  # CTAs that divide K between them, as one cluster.
    stages: int
    step: int = 2 * GROUP_SIZE  # The inputs in one stage.


@dataclasses.dataclass(frozen=True)
class GemmPlan:
    """A launch of a persistent GEMM."""

    consumers: int  # Warpgroups that multiply.
    cluster: int  # CTAs that share their rows of x by multicast.
    stages: int
    groups: int = 1  # Of 128 rows of the weights, in a job.
    out_buffers: int = 1  # Of each consumer. With a second, no store waits for the one before.
    splits: int = 1  # Jobs that divide K between them, if the product is not gated.


def plan_matmul(
    card: Card, rows: int, channels: int, width: int, must_stream: bool, gated: bool = False
) -> StreamingPlan | GemmPlan:
    """The GEMM neither widens FP8 weights nor writes float32, and those `must_stream`."""
    gemm_ctas = cdiv(rows, 2 * WGMMA_ROWS) * cdiv(channels, GROUP_SIZE)
    if must_stream or rows <= _TOO_FEW_FOR_GEMM or 4 * gemm_ctas <= card.sm_count:
        return _plan_streaming(card, rows, channels, width, round_up(rows, 8))
    splits = min(card.sm_count // cdiv(channels, GROUP_SIZE), width // _SHORTEST_SPLIT)
    if rows <= 3 * WGMMA_ROWS and splits > 2 and not gated:  # Each weight is then read only once.
        return GemmPlan(cdiv(rows, WGMMA_ROWS), cluster=1, stages=4, splits=splits)
    if rows <= WGMMA_ROWS or cdiv(rows, WGMMA_ROWS) * cdiv(channels, GROUP_SIZE) <= card.sm_count:
        return GemmPlan(consumers=1, cluster=1, stages=8)  # Larger CTAs would idle, or SMs would.
    cluster = 2 if gemm_ctas > card.sm_count else 1
    two, three = (_gemm_time(card, rows, channels, consumers, 1, cluster) for consumers in (2, 3))
    if three < two:
        return GemmPlan(consumers=3, cluster=cluster, stages=4, out_buffers=2)
    return GemmPlan(consumers=2, cluster=cluster, stages=6)


def plan_grouped(card: Card, args: MatmulArgs) -> StreamingPlan | GemmPlan:
    """A CTA's rows must lie within one tile, which rules out three consumers."""
    assert args.tile_rows is not None
    if args.weight_only or args.tile_rows < WGMMA_ROWS:
        return _plan_streaming(card, *args.sizes, args.tile_rows)
    if args.tile_rows == WGMMA_ROWS:
        return GemmPlan(consumers=1, cluster=1, stages=8 // args.x.dtype.itemsize)
    rows, channels, _ = args.sizes
    ctas = cdiv(rows, 2 * WGMMA_ROWS) * cdiv(channels, GROUP_SIZE)
    cluster = 2 if ctas > card.sm_count else 1
    return GemmPlan(consumers=2, cluster=cluster, stages=6 // args.x.dtype.itemsize)


def plan_rounded(card: Card, args: MatmulArgs) -> GemmPlan | None:
    """Jobs that hold whole groups of a gated result, or None if rounding by itself is quicker."""
    rows, channels, _ = args.sizes
    if args.tile_rows is not None:
        # Each CTA gathers its own rows, so none are shared.
        plan = GemmPlan(consumers=2, cluster=1, stages=4, groups=2)
        return plan if args.tile_rows >= plan.consumers * WGMMA_ROWS else None
    narrow = min(_gemm_time(card, rows, 2 * channels, consumers, 1) for consumers in (2, 3))
    if _gemm_time(card, rows, 2 * channels, 2, groups=2) > _WITH_ROUNDING * narrow:
        return None
    return GemmPlan(consumers=2, cluster=2, stages=4, groups=2)


def _gemm_time(
    card: Card, rows: int, channels: int, consumers: int, groups: int, cluster: int = 2
) -> float:
    jobs = cdiv(rows, consumers * WGMMA_ROWS) * cdiv(channels, cluster * groups * GROUP_SIZE)
    return cdiv(jobs, card.sm_count // cluster) * _JOB_TIMES[consumers, groups]


def plan_four_bit(card: Card, args: MatmulArgs) -> StreamingPlan | GemmPlan:
    (rows, channels, _), (job_rows, job_channels) = args.sizes, FOUR_BIT_JOB
    jobs = cdiv(rows, job_rows) * cdiv(channels, job_channels)
    # The streaming kernel reaches 70% of the GEMM's rate, and its split-K leaves no SM idle.
    fills_card = jobs >= 0.7 * round_up(jobs, card.sm_count)
    if (args.tile_rows or rows) <= _MAX_STREAMING_ROWS or not (fills_card or args.tile_rows):
        return _plan_four_bit_streaming(card, args)
    stage_bytes = _stage_bytes(args, job_rows, job_channels, GROUP_SIZE)
    stages = min((card.shared_memory - _GEMM_OTHER_BYTES) // stage_bytes, 4)
    cluster = 2 if args.tile_rows is None and jobs > card.sm_count else 1
    return GemmPlan(consumers=2, cluster=cluster, stages=stages)


def _plan_four_bit_streaming(card: Card, args: MatmulArgs) -> StreamingPlan:
    """Widening takes about three CTAs on each SM to keep up with memory.

    All CTAs should start at once, so each has few stages, and short ones if it has many rows.
    """
    rows, channels, width = args.sizes
    cta_rows = args.tile_rows or round_up(cdiv(rows, cdiv(rows, FOUR_BIT_JOB[0])), 8)
    step = GROUP_SIZE * (2 if cta_rows <= 32 else 1)
    stage_bytes = _stage_bytes(args, cta_rows, WGMMA_ROWS, step)
    other_bytes = 4 * WGMMA_ROWS * cta_rows + _CTA_OTHER_BYTES  # For the cluster's sum.
    ctas, steps = cdiv(rows, cta_rows) * cdiv(channels, WGMMA_ROWS), cdiv(width, step)
    room = card.shared_memory // (2 * stage_bytes + other_bytes) * card.sm_count
    splits = max(min(round(3 * card.sm_count / ctas), room // ctas, _most_splits(card, width)), 1)
    splits = cdiv(steps, cdiv(steps, splits))  # None is left without a step.
    stages = 2
    if ctas * splits <= 2 * card.sm_count:  # Fewer CTAs each need more bytes in flight.
        stages = min(max((card.shared_memory // 2 - other_bytes) // stage_bytes, 2), 4)
    return StreamingPlan(cta_rows, splits, stages, step)


def _stage_bytes(args: MatmulArgs, rows: int, channels: int, step: int) -> int:
    """Of x, and of the weights with their scales."""
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(args.weights))
    weight_bytes = size / math.prod(args.weights.shape)
    return math.ceil(step * (rows * args.x.dtype.itemsize + channels * weight_bytes))


def _most_splits(card: Card, width: int) -> int:
    # Pallas's interpreter has no distributed shared memory, so it cannot split.
    return 1 if card.interpreted else min(_MAX_CLUSTER, width // (2 * GROUP_SIZE))


def _plan_streaming(
    card: Card, rows: int, channels: int, width: int, tile_rows: int
) -> StreamingPlan:
    cta_rows = min(tile_rows, _MAX_STREAMING_ROWS)
    ctas = cdiv(rows, cta_rows) * cdiv(channels, WGMMA_ROWS)
    max_splits = _most_splits(card, width)
    # About one CTA for each SM saturates memory, and further splits only add to the reduction.
    # With the most rows, it takes a second CTA to hide the arithmetic.
    most_ctas = (2 if cta_rows == _MAX_STREAMING_ROWS else 1.5) * card.sm_count
    splits = 1
    while 2 * splits <= max_splits and 2 * splits * ctas <= most_ctas:
        splits *= 2
    # If a few SMs have one CTA more than the rest, smaller CTAs shorten the wait for those.
    per_sm, extra = divmod(ctas * splits, card.sm_count)
    if 1 <= per_sm <= 4 and 0 < 4 * extra <= card.sm_count and 2 * splits <= max_splits:
        splits *= 2
    # A CTA that has an SM to itself needs more bytes in flight.
    return StreamingPlan(cta_rows, splits, stages=3 if ctas * splits <= card.sm_count else 2)
