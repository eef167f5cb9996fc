"""DeltaNet's convolution and gates in `jax.numpy`."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import row_major, split_into_shares
from dsa_jax.pallas_kernels.convolution.contract import L2_EPSILON, ConvolutionArgs, Convolved
from dsa_jax.pallas_kernels.convolution.windows import rows_of_entries, rows_to_keep, with_earlier
from dsa_jax.pallas_kernels.delta_rule.contract import Inputs


def convolve(args: ConvolutionArgs) -> Convolved:
    shape, taps = (len(args.reads), args.span_rows), args.taps[args.layer[0]]
    keys, heads = args.key_heads * args.key_dim, args.value_heads

    def by_span(x: Float[Array, "R N"]) -> Float[Array, "S T N"]:
        return x[: shape[0] * shape[1]].reshape(*shape, -1)

    earlier = rows_of_entries(args.stored, args.reads, args.accepted, args.reach)
    parts = jnp.split(earlier, [args.key_dim, 2 * args.key_dim], axis=3)
    earlier = jnp.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], 2)
    rows = by_span(args.projected)[..., : len(taps)]
    # XLA would lay the window out as it does the gates, with its rows last, and transpose it.
    window = row_major(with_earlier(rows, earlier, args.reads))

    def filtered(channels: slice, heads: int) -> Float[Array, "S T heads D"]:
        x = window[..., channels].reshape(*window.shape[:2], heads, -1)
        own = taps[channels].T.reshape(-1, *x.shape[2:])
        return jax.nn.silu(sum(tap * x[:, i : i + shape[1]] for i, tap in enumerate(own)))

    q, k = (filtered(slice(first, first + keys), args.key_heads) for first in (0, keys))
    q, k = (x * lax.rsqrt(jnp.square(x).sum(3, keepdims=True) + L2_EPSILON) for x in (q, k))
    v = filtered(slice(2 * keys, None), heads)

    b, a = jnp.split(by_span(args.gates)[..., -2 * heads :].astype(jnp.float32), 2, axis=2)
    a_log, dt_bias = jnp.split(args.decay[args.layer[0]], 2)
    real = (jnp.arange(shape[1]) < args.counts[:, None])[..., None]
    beta = jnp.where(real, jax.nn.sigmoid(b), 0)
    decay = jnp.where(real, -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias), 0)
    inputs = Inputs._make(x.swapaxes(1, 2) for x in (q * args.key_dim**-0.5, k, v, beta, decay))

    kept = rows_to_keep(window, args.counts, args.reach, verifying=args.accepted is not None)
    kept = split_into_shares(kept, [keys, keys, len(taps) - 2 * keys], args.key_heads)
    place = args.stored.at[args.writes, : kept.shape[1]]
    return Convolved(inputs, place.set(kept, mode="drop", wrap_negative_indices=False))
