"""The delta rule's chunks on Hopper. A CTA takes 64 value channels of one head through them all.

The state is transposed, so every product here is the transpose of the reference's. Each chunk waits
for the one before, so latency sets the time: a second warpgroup starts the copies, and products
that do not depend on each other are waited for together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.arrays import fp8_scale
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.intrinsics import Intrinsics
from dsa_jax.pallas_kernels.common.mosaic.launch import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    WGMMA_ROWS,
    Ref,
    full,
    launch,
    matmul_nt,
    operand_transforms,
    per_column,
    per_row,
)
from dsa_jax.pallas_kernels.delta_rule.contract import CONTINUED, Advanced, SpanArgs
from dsa_jax.pallas_kernels.delta_rule.mosaic.coupling import couple
from dsa_jax.pallas_kernels.delta_rule.mosaic.state import (
    Share,
    State,
    Stored,
    exp_for_each_channel,
)
from dsa_jax.pallas_kernels.delta_rule.reference import cumulative

_STAGES = 4

type _Entries = tuple[Int[Array, ""], Int[Array, ""]]  # What a chunk reads and writes.


class _Scaled(NamedTuple):
    """A state whose value channels are each divided by a power of two."""

    values: State
    scales: Float[Array, " 64"]

    @staticmethod
    def of(state: State) -> "_Scaled":
        return _Scaled(state, full(WGMMA_ROWS, 1, PER_ROW))

    @property
    def unscaled(self) -> State:
        return self.values * per_row(self.scales, self.values)


def prefill(args: SpanArgs, card: Card) -> Advanced:
    (chunks, heads, rows, value_dim), key_dim = args.rows.v.shape, args.rows.k.shape[3]
    heads_per_key = heads // args.rows.k.shape[1]
    ops, decays = Intrinsics(card.interpreted), cumulative(args.rows.decay)
    states = Stored(args.states, ops)

    def body(
        refs: dict[str, Ref], out: Ref, staged: dict[str, Ref], identity: Ref, loaded: Ref,
        consumed: Ref, has_identity: Ref,
    ) -> None:  # fmt: skip
        share, warpgroup = Share.from_grid(), lax.axis_index("warpgroup")
        head, own = share.head, share.channels

        def produce(chunk: Int[Array, ""]) -> None:
            stage, key_head = lax.rem(chunk, _STAGES), lax.div(head, heads_per_key)
            pl.when(chunk >= _STAGES)(lambda: plgpu.barrier_wait(consumed.at[stage]))
            barrier = loaded.at[stage]
            for i, name in enumerate("kq"):
                half = staged["kq"].at[stage, pl.ds(i * rows, rows)]
                plgpu.copy_gmem_to_smem(refs[name].at[chunk, key_head], half, barrier)
            values = refs["v"].at[chunk, head, :, own]
            plgpu.copy_gmem_to_smem(values, staged["v"].at[stage], barrier)
            for name in ("solver", "attention", "beta", "decays"):
                plgpu.copy_gmem_to_smem(refs[name].at[chunk, head], staged[name].at[stage], barrier)

        def load_entries(chunk: Int[Array, ""] | int) -> _Entries:
            chunk = jnp.minimum(chunk, chunks - 1)
            return refs["reads"][chunk], refs["writes"][chunk]

        def run_chunk(chunk: Int[Array, ""], carry: tuple[_Scaled, _Entries]) -> tuple:
            state, (read, write) = carry
            next_entries = load_entries(chunk + 1)  # A chunk early, to hide their latency.
            state = lax.cond(
                read == CONTINUED, lambda: state, lambda: _Scaled.of(states.load(refs, read, share))
            )
            stage = lax.rem(chunk, _STAGES)
            plgpu.barrier_wait(loaded.at[stage])
            operands = {name: ref.at[stage] for name, ref in staged.items()}
            # wgmma is the cheapest way to bring the values into registers, transposed.
            values = matmul_nt(operands.pop("v").transpose((1, 0)), identity)
            outputs, state = _advance(state, values, ops, **operands)
            plgpu.barrier_arrive(consumed.at[stage])
            ops.store_transposed(out.at[chunk, head, :, own], outputs)
            pl.when(write < len(args.states))(
                lambda: states.store(refs, write, share, state.unscaled)
            )
            return state, next_entries

        @pl.when(warpgroup == 1)
        def _producer() -> None:
            plgpu.copy_gmem_to_smem(refs["identity"], identity, has_identity)
            pl.loop(0, chunks)(produce)
            for stage in range(min(_STAGES, chunks)):
                plgpu.barrier_wait(consumed.at[stage])

        @pl.when(warpgroup == 0)
        def _consumer() -> None:
            plgpu.barrier_wait(has_identity)
            zeros = _Scaled.of(full((WGMMA_ROWS, key_dim), 0, MATRIX))
            lax.fori_loop(0, chunks, run_chunk, (zeros, load_entries(0)))

    # wgmma's contraction must be a multiple of the swizzle, and most here are over a chunk's rows.
    transforms = operand_transforms(rows, jnp.float16)
    shapes = {"kq": (2 * rows, key_dim), "solver": (rows, rows), "attention": (rows, rows)}
    staged = {
        name: plgpu.SMEM((_STAGES, *shape), jnp.float16, transforms=transforms)
        for name, shape in shapes.items()
    }
    staged["v"] = plgpu.SMEM((_STAGES, rows, WGMMA_ROWS), jnp.bfloat16, transforms=transforms)
    staged |= {name: plgpu.SMEM((_STAGES, rows), jnp.float32) for name in ("beta", "decays")}
    kernel = launch(
        body,
        "dsa_delta_chunks",
        card,
        {"head": heads, "part": value_dim // WGMMA_ROWS},
        num_threads=2,
        thread_name="warpgroup",
        out_type=jax.ShapeDtypeStruct(args.rows.v.shape, jnp.float32),
        scratch_types=[
            staged,
            plgpu.SMEM((rows, rows), jnp.bfloat16, transforms=transforms),
            plgpu.Barrier(num_arrivals=len(staged) + 1, num_barriers=_STAGES),
            plgpu.Barrier(num_barriers=_STAGES),
            plgpu.Barrier(),
        ],
    )
    operands = {"q": args.rows.q, "k": args.rows.k, "v": args.rows.v, "decays": decays}
    identity = jnp.asarray(np.eye(rows), jnp.bfloat16)  # A constant, where `jnp.eye` is a launch.
    operands |= {"beta": args.rows.beta, "identity": identity}
    operands |= couple(args.rows, decays, card)._asdict()
    out = kernel(operands | states.operands | {"reads": args.reads, "writes": args.writes})
    return out, states.updated()


def _advance(
    state: _Scaled, values: Float[Array, "64 T"], ops: Intrinsics,
    kq: Ref, solver: Ref, attention: Ref, beta: Ref, decays: Ref,
) -> tuple[Float[Array, "64 T"], _Scaled]:  # fmt: skip
    """Computes one chunk's outputs, and the state after it. `kq` has its keys, then its queries."""
    rows = values.shape[1]

    def scale_rows(x: Float[Array, "64 T"], log: Float[Array, " T"]) -> Float[Array, "64 T"]:
        return x * per_column(jnp.exp(log), x)

    def product(left: Array, right: Ref) -> Array:
        """`left @ right.T`."""
        return ops.wgmma_products(left.astype(jnp.float16), right.transpose((1, 0)))[0]

    so_far, betas = (plgpu.load(x, layout=PER_COLUMN, optimized=False) for x in (decays, beta))
    values *= per_column(betas, values)
    largest = jnp.abs(state.values).max(axis=1) * state.scales
    scales = fp8_scale(jnp.maximum(largest, jnp.abs(values).max(axis=1)))
    values *= per_row(1 / scales, values)
    matrix = state.values * per_row(state.scales * (1 / scales), state.values)

    both, total = product(matrix, kq), decays[rows - 1]
    predicted, recalled = (scale_rows(x, so_far) for x in (both[:, :rows], both[:, rows:]))
    updates = product(values - predicted * per_column(betas, values), solver)
    matrix *= per_row(exp_for_each_channel(total), matrix)
    decayed = scale_rows(updates, total - so_far)
    matrix, outputs = ops.wgmma_accumulate_all(
        (matrix, decayed.astype(jnp.float16), kq.at[pl.ds(0, rows)]),
        (recalled, updates.astype(jnp.float16), attention.transpose((1, 0))),
    )
    return outputs * per_row(scales, outputs), _Scaled(matrix, scales)
