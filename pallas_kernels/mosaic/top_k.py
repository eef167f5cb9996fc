"""Launches the top-k program, with one thread block or cluster for each row."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.mosaic.launch import Ref, launch
from dsa_jax.pallas_kernels.mosaic.simt import INPUT, ThreadBlock, Word, address
from dsa_jax.pallas_kernels.mosaic.top_k_plan import plan_top_k
from dsa_jax.pallas_kernels.mosaic.top_k_program import RowTopK


@functools.partial(jax.jit, static_argnames=("k", "card"))
def top_k(
    scores: Float[Array, "R N"],
    starts: Int[Array, " R"] | None,
    ends: Int[Array, " R"] | None,
    k: int,
    card: Card,
) -> Int[Array, "R k"]:
    rows, width = scores.shape
    itemsize, plan = scores.dtype.itemsize, plan_top_k(card, rows, width, k)
    scalar = plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=(INPUT, plgpu.RefType(), plgpu.RefType(), *[scalar] * 4))
    def program(_: Any, scores: Any, out: Any, shared: Any, *scalars: Any) -> None:
        row, rank, start, end = (Word(x.registers.item()) for x in scalars)
        block = ThreadBlock(shared)
        first = block.advance(
            block.advance(address(scores), row, width * itemsize), start, itemsize
        )
        result = block.advance(address(out), row, 4 * k)
        RowTopK(block, plan, k, width, itemsize, first, end - start, result, rank).run()

    def body(scores: Ref, bounds: dict[str, Ref], out: Ref, shared: Ref) -> None:
        row = lax.axis_index("row")
        # Clipping here saves a launch, which is much of a single row's time.
        start = jnp.clip(bounds["starts"][row], 0, width) if "starts" in bounds else jnp.int32(0)
        end = jnp.clip(bounds["ends"][row], start, width) if "ends" in bounds else jnp.int32(width)
        program(scores, out, shared, row, lax.axis_index("split"), start, end)

    bounds = {name: x for name, x in (("starts", starts), ("ends", ends)) if x is not None}
    return launch(
        body,
        "dsa_top_k",
        card,
        {"row": rows},
        cluster=(plan.splits,),
        cluster_names=("split",),
        num_threads=plan.threads // 128,
        thread_name="warpgroup",
        out_type=jax.ShapeDtypeStruct((rows, k), jnp.int32),
        scratch_types=[plgpu.SMEM((plan.shared_bytes // 4,), jnp.int32)],
    )(scores, bounds)
