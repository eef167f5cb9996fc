"""Where a module's constructor gets its arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from dsa_jax.sharding.parameters import LogicalAxis, Parameter, Tensor


@dataclasses.dataclass(frozen=True)
class Weights:
    """A source of parameters, by their names in a checkpoint. `weights / "mlp"` is a sub-scope.

    A module declares each shape once, by asking for it. What `get` does with the request decides
    whether building the module loads it, or only lists its parameters.
    """

    get: Callable[[Parameter], Any]
    dtype: Any = jnp.float32  # Of matrices.
    tp: int = 1
    prefix: str = ""

    def __truediv__(self, name: object) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, module: str, *shape: int, head_dim: int | None = None) -> Tensor:
        """The tensor `<scope>.<module>.weight`."""
        return Tensor(f"{self.prefix}{module}.weight", shape, head_dim)

    def matrix(self, *tensors: Tensor, axes: tuple[LogicalAxis, ...]) -> nnx.Param:
        """A matmul's operand, in the model's dtype."""
        return nnx.Param(self.get(Parameter(tensors, axes, self.dtype, self.tp)))

    def elementwise(self, *tensors: Tensor, axes: tuple[LogicalAxis, ...] = ()) -> nnx.Param:
        """A small weight, such as a norm's. It stays in float32, as some checkpoints store it."""
        return nnx.Param(self.get(Parameter(tensors, axes, jnp.float32, self.tp)))


def declared_parameters(
    build: Callable[[Weights], object], dtype: Any = jnp.float32, tp: int = 1
) -> list[Parameter]:
    """The parameters that `build` asks for. Nothing is loaded."""
    parameters = []

    def record(parameter: Parameter) -> jax.ShapeDtypeStruct:
        parameters.append(parameter)
        return jax.ShapeDtypeStruct(parameter.shape, parameter.dtype)

    build(Weights(record, dtype, tp))
    return parameters
