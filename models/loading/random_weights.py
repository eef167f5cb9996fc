"""Stands in for a checkpoint, so that benchmarks need only a `config.json`."""

import functools
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.models.config import ModelConfig
from dsa_jax.sharding.parameters import Index, Parameter, Tensor


class RandomWeights:
    """Has `Checkpoint`'s interface. A tensor's values depend on its name and shape alone."""

    def __init__(self, config: ModelConfig) -> None:
        self.tie_embeddings, self.fp8 = config.tie_embeddings, config.fp8
        self.shapes: dict[str, tuple[int, ...]] = {}

    def check(self, parameters: Iterable[Parameter]) -> None:
        """Takes on the tensors of these parameters."""
        self.shapes = {x.name: x.shape for parameter in parameters for x in parameter.tensors}

    def read(self, tensor: Tensor, index: Index, dtype: DTypeLike) -> Float[Array, "..."]:
        if len(tensor.shape) == 1:
            return jnp.ones(tensor.shape, dtype)[index]
        return _normal(_seed(tensor.name), tensor.shape, dtype)[index]

    def sample(self, name: str, index: Index) -> Float[np.ndarray, "..."]:
        """The seed stands for the values, which would take long to make."""
        return np.array(_seed(name), np.float32)


def _seed(name: str) -> np.uint32:
    return np.uint32(zlib.crc32(name.encode()))


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: Array, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    return (0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.float32)).astype(dtype)
