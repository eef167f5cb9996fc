"""Latent attention in `jax.numpy`, as paged attention whose values are its keys."""

from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.attention.contract import AttentionArgs
from dsa_jax.pallas_kernels.attention.reference import paged_attention
from dsa_jax.pallas_kernels.latent.contract import LatentArgs


def latent_attention(args: LatentArgs) -> Float[Array, "R H V"]:
    pages, factor = args.keys[:, None, None], args.scale * args.q.shape[2] ** 0.5
    paged = AttentionArgs(args.q, pages, pages, args.slots, None, args.counts, logit_factor=factor)
    return paged_attention(paged)[:, :, : args.value_dim]
