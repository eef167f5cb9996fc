"""Sparse latent attention on Hopper."""

from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.attention.mosaic.softmax import merge_splits
from dsa_jax.pallas_kernels.common.arrays import pad_axis, round_up
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.common.mosaic.launch import WGMMA_ROWS
from dsa_jax.pallas_kernels.latent.contract import VALUE_DIM, LatentArgs
from dsa_jax.pallas_kernels.latent.mosaic.kernel import attend_in_splits


def latent_attention(args: LatentArgs, card: Card) -> Float[Array, "R H V"]:
    """Pads the heads to wgmma's rows, launches the kernel, and merges its splits."""
    rows, heads, _ = args.q.shape
    q = pad_axis(args.q, 1, round_up(heads, WGMMA_ROWS))
    outputs, lse = attend_in_splits(q, args, card)
    out = outputs[0] if len(outputs) == 1 else merge_splits(outputs, lse, q.dtype, card)
    return out.reshape(rows, -1, VALUE_DIM)[:, :heads]
