"""The compute-bound kernel, for many rows that have the dtype of the weights.

It is persistent and warp-specialized: a producer warpgroup copies with TMA, and up to three
consumers multiply 64 rows each. Tensor cores sum FP8 products in less than float32, so each group
of 128 input channels starts from zero, and is then scaled and added to a float32 accumulator. While
one consumer does that, another has the tensor cores.

In a gated matmul, a CTA's 128 channels are 64 of the gate and the same 64 of the value.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import LOG2_E, cdiv, pad_axis, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    full,
    iota,
    launch,
    matmul_nt,
    operand_buffer,
    per_column,
    per_row,
)
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE, MatmulArgs
from dsa_jax.pallas_kernels.matmul.mosaic.operands import Part, find_parts, operands
from dsa_jax.pallas_kernels.matmul.mosaic.plan import GemmPlan

_CHANNELS = GROUP_SIZE  # In one CTA, so that a part's weights share their scale.
_STORE_CHANNELS = 64  # Of the output in one TMA store. More would cost a pipeline stage.
_BAND = 8  # Jobs along M that run together, so that their operands stay in L2.
# By the number of consumers, the registers for a thread of the producer and of a consumer.
_REGISTERS = {1: (40, 232), 2: (40, 232), 3: (32, 160)}

type _Scalar = Int[Array, ""]
type _Sums = list[Float[Array, "64 channels"]]  # For each part.


def gemm(args: MatmulArgs, plan: GemmPlan, card: Card) -> Float[Array, "M N"]:
    rows, channels, width = args.sizes
    padded_rows, padded_channels = round_up(rows, 8), round_up(channels, _STORE_CHANNELS)
    groups, stages = cdiv(width, GROUP_SIZE), plan.stages
    cta_rows, part_channels = plan.consumers * WGMMA_ROWS, _CHANNELS // args.parts
    part_starts = range(0, _CHANNELS, part_channels)
    producer_registers, consumer_registers = _REGISTERS[plan.consumers]
    # A job is the part of the output that a cluster computes at a time.
    job_grid = cdiv(rows, cta_rows), cdiv(channels, plan.cluster * part_channels)
    all_jobs = job_grid[0] * job_grid[1]
    clusters = min(all_jobs, card.sm_count // plan.cluster)
    multicast = ("cluster",) if plan.cluster > 1 else None
    ops = Intrinsics(card.interpreted)

    def body(
        refs: dict[str, Ref], out: Ref, x_smem: Ref, weight_smem: Ref, scale_smem: Ref,
        out_smem: Ref, loaded: Ref, consumed: Ref,
    ) -> None:  # fmt: skip
        cluster, rank, warpgroup = map(lax.axis_index, ("work", "cluster", "warpgroup"))
        jobs = refs["jobs"][0] if "jobs" in refs else all_jobs
        own_jobs = lax.div(jobs - cluster + (clusters - 1), clusters)

        def locate(i: _Scalar) -> tuple[_Scalar, _Scalar, list[Part]]:
            """The first row and channel of this CTA's i-th job, and its matrix's parts."""
            job = i * clusters + cluster
            if args.tile_rows is None:
                row, column = plgpu.planar_snake(job, job_grid, 0, min(_BAND, job_grid[0]))
            else:  # Tile by tile, so that the skipped ones come last.
                row, column = lax.div(job, job_grid[1]), lax.rem(job, job_grid[1])
            first_row = row * cta_rows
            first_channel = (column * plan.cluster + rank) * part_channels
            return first_row, first_channel, find_parts(args, refs, first_row)[0]

        def store(
            sums: _Sums, first_row: _Scalar, first_channel: _Scalar, parts: list[Part]
        ) -> None:
            """Applies the scales that do not vary along K, and stores through shared memory."""
            if "x_row_scales" in refs:
                row = first_row + iota(WGMMA_ROWS, PER_ROW)
                row_scales = ops.gather(refs["x_row_scales"], row, PER_ROW)
                sums = [acc * per_row(row_scales, acc) for acc in sums]
            for first in range(0, part_channels, _STORE_CHANNELS):
                products = []
                for acc, part in zip(sums, parts, strict=True):
                    product = acc[:, first : first + _STORE_CHANNELS]
                    if "weight_channel_scales" in refs:
                        first_scale = part.channel_scales + first_channel + first
                        channel = first_scale + iota(_STORE_CHANNELS, PER_COLUMN)
                        scales = ops.gather(refs["weight_channel_scales"], channel, PER_COLUMN)
                        product *= per_column(scales, product)
                    products.append(product.astype(jnp.bfloat16))
                result = _swiglu(*products) if args.gated else products[0]
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                out_smem[warpgroup] = result
                plgpu.commit_smem()
                columns = pl.ds(first_channel + first, _STORE_CHANNELS)
                target = out.at[pl.ds(first_row, WGMMA_ROWS), columns]
                plgpu.copy_smem_to_gmem(out_smem.at[warpgroup], target)

        @pl.when(warpgroup == plan.consumers)
        def _producer() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")

            @pl.loop(0, own_jobs)
            def _(i: _Scalar) -> None:
                first_row, first_channel, parts = locate(i)
                job_rows = pl.ds(first_row, cta_rows)

                @pl.loop(0, groups)
                def _(group: _Scalar) -> None:
                    step = i * groups + group
                    stage, k = lax.rem(step, stages), pl.ds(group * GROUP_SIZE, GROUP_SIZE)
                    pl.when(step >= stages)(lambda: plgpu.barrier_wait(consumed.at[stage]))
                    x, barrier = refs["x"].at[job_rows, k], loaded.at[stage]
                    plgpu.copy_gmem_to_smem(x, x_smem.at[stage], barrier, collective_axes=multicast)
                    for j, part in enumerate(parts):
                        own = pl.ds(part.weights + first_channel, part_channels)
                        target = weight_smem.at[stage, pl.ds(j * part_channels, part_channels)]
                        plgpu.copy_gmem_to_smem(refs["weights"].at[own, k], target, barrier)
                    if "x_group_scales" in refs:
                        scales = refs["x_group_scales"].at[group, job_rows]
                        plgpu.copy_gmem_to_smem(scales, scale_smem.at[stage], barrier)

            # A CTA must not exit while another can still arrive on its barriers.
            @pl.loop(0, jnp.minimum(own_jobs * groups, stages))
            def _(stage: _Scalar) -> None:
                plgpu.barrier_wait(consumed.at[stage])

        @pl.when(warpgroup < plan.consumers)
        def _consumer() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            row_offset = pl.multiple_of(warpgroup * WGMMA_ROWS, WGMMA_ROWS)
            own_rows = pl.ds(row_offset, WGMMA_ROWS)

            @pl.loop(0, own_jobs)
            def _(i: _Scalar) -> None:
                first_row, first_channel, parts = locate(i)
                channel_group = lax.div(jnp.minimum(first_channel, channels - 1), GROUP_SIZE)

                def add_group(group: _Scalar, sums: _Sums) -> _Sums:
                    stage, x_scales = lax.rem(i * groups + group, stages), None
                    weight_scales = [None] * args.parts
                    if "weight_group_scales" in refs:
                        own = (part.group_scales + channel_group for part in parts)
                        weight_scales = [refs["weight_group_scales"][at, group] for at in own]
                    plgpu.barrier_wait(loaded.at[stage])
                    if "x_group_scales" in refs:
                        own_scales = scale_smem.at[stage, own_rows]
                        x_scales = plgpu.load(own_scales, layout=PER_ROW, optimized=False)
                    partial = matmul_nt(x_smem.at[stage, own_rows], weight_smem.at[stage])
                    if card.interpreted:
                        plgpu.commit_smem()  # The interpreter wants a fence after the scales' load.
                    plgpu.barrier_arrive(consumed.at[stage])
                    terms = (partial[:, j : j + part_channels] for j in part_starts)
                    scaled = (_scaled(*x, x_scales) for x in zip(terms, weight_scales, strict=True))
                    return list(map(jnp.add, sums, scaled))

                zeros = [full((WGMMA_ROWS, part_channels), 0, MATRIX)] * args.parts
                sums = lax.fori_loop(0, groups, add_group, zeros)
                store(sums, first_row + row_offset, first_channel, parts)

            plgpu.wait_smem_to_gmem(0)

    consumed: Any = plgpu.Barrier(num_arrivals=plan.consumers, num_barriers=stages)
    if multicast:
        # A multicast overwrites a stage in every CTA, so it waits for the consumers of all.
        consumed = plgpu.ClusterBarrier(
            collective_axes=multicast, num_arrivals=plan.consumers, num_barriers=stages
        )
    stage_copies = 1 + args.parts + (args.x_group_scales is not None)
    kernel = launch(
        body,
        "dsa_persistent_gemm",
        card,
        {"work": clusters},
        cluster=(plan.cluster,),
        cluster_names=("cluster",),
        num_threads=plan.consumers + 1,
        thread_name="warpgroup",
        out_type=jax.ShapeDtypeStruct((padded_rows, padded_channels), jnp.bfloat16),
        scratch_types=[
            operand_buffer((stages, cta_rows, GROUP_SIZE), args.x.dtype),
            operand_buffer((stages, _CHANNELS, GROUP_SIZE), args.weights.dtype),
            plgpu.SMEM((stages, cta_rows), jnp.float32),
            operand_buffer((plan.consumers, WGMMA_ROWS, _STORE_CHANNELS), jnp.bfloat16),
            plgpu.Barrier(num_arrivals=stage_copies, num_barriers=stages),
            consumed,
        ],
    )
    x_group_scales = jobs = None
    if args.x_group_scales is not None:
        # Transposed, so that one group's scales are contiguous for TMA.
        x_group_scales = pad_axis(args.x_group_scales.T, 1, padded_rows)
    if args.tile_experts is not None:  # The work ends with the last tile that is not skipped.
        tiles = len(args.tile_experts)
        ends = jnp.where(args.has_matrix(args.tile_experts), jnp.arange(tiles) + 1, 0)
        jobs = ends.max(keepdims=True) * (all_jobs // tiles)
    return kernel(operands(args, x_group_scales=x_group_scales, jobs=jobs))[:rows, :channels]


def _scaled(
    sums: Float[Array, "64 N"],
    weight_scale: Float[Array, ""] | None,
    x_scales: Float[Array, " 64"] | None,
) -> Float[Array, "64 N"]:
    if x_scales is None:
        return sums if weight_scale is None else sums * weight_scale
    return sums * per_row(x_scales if weight_scale is None else x_scales * weight_scale, sums)


def _swiglu(gate: Float[Array, "64 N"], value: Float[Array, "64 N"]) -> Float[Array, "64 N"]:
    wide = gate.astype(jnp.float32)
    silu = wide / (1 + jnp.exp2(wide * -LOG2_E))
    return (silu * value.astype(jnp.float32)).astype(gate.dtype)
