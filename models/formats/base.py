"""What every format of weights provides."""

import abc
from typing import Any, ClassVar

from jaxtyping import Array, Float, Int

from dsa_jax.models.formats.w8a8 import W8A8
from dsa_jax.pallas_kernels.few_rows import Stacked
from dsa_jax.sharding.parameters import LogicalAxis, Parameter, Tensor


class Matrix(abc.ABC):
    """One rank's share of an `[outputs, inputs]` matrix, or of those of several experts in a row.

    A subclass is a dataclass and a pytree. It holds no tensor's name, so that blocks of one kind
    can share a stack.

    Attributes:
        layer: If set, the arrays have a first axis of layers, and this one's matrix is used.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    layer: Int[Array, ""] | None

    @property
    @abc.abstractmethod
    def array(self) -> Float[Array, "O I"]:
        """The weights as a plain array, for a matrix whose inputs `tp` does not cut."""

    @property
    def stacked(self) -> Stacked | None:
        """The matrix as the kernels for few rows take it, if they take its format."""
        return None

    def w8a8(self, tile_rows: int, dtype: Any, experts: int | None = None) -> W8A8 | None:
        """The matrix, if its products with such rows round them to FP8 in groups of channels."""
        return None

    @abc.abstractmethod
    def project(self, x: Float[Array, "R I"], dtype: Any = None) -> Float[Array, "R O"]:
        """`x @ matrix.T` in `dtype`, or in the dtype of `x`."""

    @abc.abstractmethod
    def gated(self, x: Float[Array, "R I"]) -> Float[Array, "R O/2"]:
        """`silu(gate) * value`, where the outputs are a gate and then a value."""

    @abc.abstractmethod
    def grouped(
        self,
        x: Float[Array, "R I"],
        experts: int,
        tile_experts: Int[Array, " tiles"],
        rows: Int[Array, " slots"] | None = None,
        gated: bool = False,
    ) -> Float[Array, "slots _"]:
        """`grouped_matmul`, by the matrices of this many experts."""


class WeightFormat(abc.ABC):
    """How devices hold a matrix. A subclass is a frozen dataclass, and equal formats are fused."""

    @property
    @abc.abstractmethod
    def label(self) -> str:
        """The format's name in messages."""

    @abc.abstractmethod
    def parameter(
        self, tensors: tuple[Tensor, ...], axes: tuple[LogicalAxis, ...], dtype: Any, tp: int
    ) -> Parameter:
        """Describes the arrays that hold these tensors, in a model that computes in `dtype`."""

    @abc.abstractmethod
    def matrix(self, parameter: Any, arrays: Any, experts: int = 1) -> Matrix:
        """The matrix that a `parameter` of this format stands for, once it is loaded."""

    def format_of(self, name: str) -> "WeightFormat":
        """A format can stand for a `Quantization` that gives it to every projection."""
        return self


def by_expert(x: Float[Array, "*layers rows I"], experts: int) -> Float[Array, "*layers E _ I"]:
    return x.reshape(*x.shape[:-2], experts, -1, x.shape[-1])
