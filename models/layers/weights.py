"""Where a module's constructor gets its arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from dsa_jax.models.layers.dense_matrix import DenseMatrix
from dsa_jax.models.layers.fp8_format import Fp8Format
from dsa_jax.models.layers.fp8_matrix import Fp8Matrix
from dsa_jax.models.layers.ngram_table import NgramTable, NgramTableSpec
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.sharding.fp8_parameters import Fp8Parameter
from dsa_jax.sharding.parameters import LogicalAxis, Parameter, Stack, Tensor


@dataclasses.dataclass(frozen=True)
class Weights:
    """A source of parameters, by their names in a checkpoint. `weights / "mlp"` is a sub-scope.

    A module declares each shape once, by asking for it. What `get` does with the request decides
    whether building the module loads it, or only lists its parameters.
    """

    get: Callable[[Parameter | Stack], Any]
    dtype: Any = jnp.float32  # Of matrices.
    tp: int = 1
    fp8: Fp8Format | None = None  # Says which matrices are held in FP8 instead.
    prefix: str = ""
    # What stays on the host. A module that is built only for its shapes has none.
    tables: Mapping[NgramTableSpec, NgramTable] = dataclasses.field(default_factory=dict)

    def __truediv__(self, name: object) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(
        self, module: str, *shape: int, head_dim: int | None = None, quantizable: bool = True
    ) -> Tensor:
        """The tensor `<scope>.<module>.weight`."""
        return Tensor(f"{self.prefix}{module}.weight", shape, head_dim, quantizable=quantizable)

    def matrices(self, *tensors: Tensor, axes: tuple[LogicalAxis, ...]) -> nnx.Param:
        """A matmul's operand, as a tuple of `DenseMatrix`es and `Fp8Matrix`es.

        Neighbouring tensors of one format are fused, so the tuple usually has one entry.
        """
        groups = itertools.groupby(tensors, self._fp8_format)
        return nnx.Param(tuple(self._matrix(tuple(group), axes, fp8) for fp8, group in groups))

    def stack(self, *experts: tuple[Tensor, ...], axes: tuple[LogicalAxis, ...]) -> nnx.Param:
        """A grouped matmul's operand, in which the fused tensors of each expert follow one another.

        One kernel reads them all, so they stay in FP8 only if every one is.
        """
        tensors = tuple(itertools.chain(*experts))
        fp8 = self.fp8 if all(map(self._fp8_format, tensors)) else None
        return nnx.Param(self._matrix(tensors, axes, fp8, len(experts)))

    def elementwise(self, *tensors: Tensor, axes: tuple[LogicalAxis, ...] = ()) -> nnx.Param:
        """A small weight, such as a norm's. It stays in float32, as some checkpoints store it."""
        return nnx.Param(self.get(Parameter(tensors, axes, jnp.float32, self.tp)))

    def _matrix(
        self,
        tensors: tuple[Tensor, ...],
        axes: tuple[LogicalAxis, ...],
        fp8: Fp8Format | None,
        experts: int = 1,
    ) -> Any:
        if fp8 is None:
            return DenseMatrix(self.get(Parameter(tensors, axes, self.dtype, self.tp)))
        parameter = Fp8Parameter(tensors, axes, FP8, self.tp, fp8.per_channel)
        return Fp8Matrix.of(parameter, self.get(parameter), fp8.weight_only, experts)

    def _fp8_format(self, tensor: Tensor) -> Fp8Format | None:
        return (
            self.fp8 if self.fp8 and tensor.quantizable and self.fp8.is_fp8(tensor.name) else None
        )


def declared_parameters(
    build: Callable[[Weights], object],
    dtype: Any = jnp.float32,
    tp: int = 1,
    fp8: Fp8Format | None = None,
) -> list[Parameter | Stack]:
    """The parameters that `build` asks for. Nothing is loaded."""
    parameters = []

    def record(parameter: Parameter | Stack) -> Any:
        parameters.append(parameter)
        return parameter.abstract()

    build(Weights(record, dtype, tp, fp8))
    return parameters
