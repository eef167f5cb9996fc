"""The SwiGLU feed-forward layer."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from dsa_jax.models.layers.linear import Linear
from dsa_jax.models.layers.weights import Weights
from dsa_jax.sharding.mesh import MeshShape


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    hidden_size: int
    intermediate_size: int

    def build(self, weights: Weights) -> "Mlp":
        return Mlp(weights / "mlp", self)

    def mesh_obstacle(self, mesh: MeshShape) -> str | None:
        return f"MLP of {self.intermediate_size}" if self.intermediate_size % mesh.tp else None

    def workspace_per_row(self, mesh: MeshShape, itemsize: int) -> int:
        return 4 * self.intermediate_size // mesh.tp * itemsize


class Mlp(nnx.Module):
    def __init__(self, weights: Weights, spec: MlpSpec) -> None:
        hidden, intermediate = spec.hidden_size, spec.intermediate_size
        gate = weights.tensor("gate_proj", intermediate, hidden)
        up = weights.tensor("up_proj", intermediate, hidden)
        down = weights.tensor("down_proj", hidden, intermediate)
        self.gate_up = Linear(weights, gate, up, axes=("mlp", "embed"))
        self.down = Linear(weights, down, axes=("embed", "mlp"))

    def __call__(self, x: Float[Array, "R E"]) -> Float[Array, "R E"]:
        gate, up = jnp.split(self.gate_up(x), 2, axis=1)
        return self.down((jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype))
