"""The matmuls on Hopper: a memory-bound kernel for few rows, and a GEMM for many."""

from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.matmul.contract import MatmulArgs
from dsa_jax.pallas_kernels.matmul.mosaic.gemm import gemm
from dsa_jax.pallas_kernels.matmul.mosaic.plan import GemmPlan, plan_grouped, plan_matmul
from dsa_jax.pallas_kernels.matmul.mosaic.streaming import streaming_matmul


def matmul(args: MatmulArgs, card: Card) -> Float[Array, "M N"]:
    if args.tile_rows is None:
        plan = plan_matmul(card, *args.sizes, args.weight_only)
    else:
        plan = plan_grouped(card, args)
    if isinstance(plan, GemmPlan):
        return gemm(args, plan, card)
    return streaming_matmul(args, plan, card)
