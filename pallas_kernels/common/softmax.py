"""Softmax mass: for each column, the sum over heads of that head's softmax probability.

Both functions take logits that are -inf where a column is masked, and keep such columns at -inf.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from dsa_jax.pallas_kernels.common.arrays import MIN_LOGIT

type _MaxAndSum = tuple[Float[Array, ""], Float[Array, ""]]


def softmax_mass(
    logits: Float[Array, "R H ... N"], head_axes: tuple[int, ...] = (1,)
) -> Float[Array, "R ... N"]:
    """The plain form, with one pass for the maximum and one for the sum. References use it."""
    row_max = jnp.maximum(logits.max(-1, keepdims=True), MIN_LOGIT)
    logsumexp = row_max + jnp.log(jnp.exp(logits - row_max).sum(-1, keepdims=True))
    first_head = tuple(0 if axis in head_axes else slice(None) for axis in range(logits.ndim))
    masked = logits[first_head] == -jnp.inf
    return jnp.where(masked, -jnp.inf, jnp.exp(logits - logsumexp).sum(head_axes))


def online_softmax_mass(
    logits: Float[Array, "R H ... N"], head_axes: tuple[int, ...] = (1,)
) -> Float[Array, "R ... N"]:
    """The form that follows a kernel. It finds the maximum and the sum in one read."""

    def combine(a: _MaxAndSum, b: _MaxAndSum) -> _MaxAndSum:
        (a_max, a_sum), (b_max, b_sum) = a, b
        rescale = jnp.exp(-jnp.abs(a_max - b_max))
        total = jnp.where(a_max > b_max, a_sum + b_sum * rescale, b_sum + a_sum * rescale)
        return jnp.maximum(a_max, b_max), total

    terms = jnp.maximum(logits, MIN_LOGIT), jnp.ones_like(logits)
    identity = jnp.float32(MIN_LOGIT), jnp.float32(0)
    row_max, row_sum = lax.reduce(terms, identity, combine, (logits.ndim - 1,))
    probs = jnp.exp(logits - row_max[..., None]) / row_sum[..., None]
    return jnp.where(logits == -jnp.inf, -jnp.inf, probs).sum(head_axes)
