"""Short digests that tell one model's weights from another's.

Sparse plans and batch outputs store them, so neither recipe may ever change.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np

from dsa_jax.models.config import ModelConfig
from dsa_jax.models.layers.weights import Weights
from dsa_jax.models.loading.checkpoint import Checkpoint
from dsa_jax.models.loading.random_weights import RandomWeights

type WeightSource = Checkpoint | RandomWeights

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 4, 256


def fingerprint(source: WeightSource) -> str:
    """Covers every tensor's name and shape, all of each vector, and a corner of each matrix.

    It reads the files, so the mesh and the dtype play no part. A corner lies in one Orbax chunk.
    """

    def describe(name: str) -> bytes:
        shape = shapes[name]
        limits = shape if len(shape) == 1 else (_SAMPLED_ROWS, _SAMPLED_COLUMNS, *shape[2:])
        # Not strict, since a scale can be a scalar.
        corner = tuple(slice(0, min(size, most)) for size, most in zip(shape, limits, strict=False))
        # Rounded, so that a float32 checkpoint and its bfloat16 copy count as one model.
        values = source.sample(name, corner).astype(jnp.bfloat16)
        return f"{name} {list(shape)}".encode() + values.tobytes()

    shapes = source.shapes
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256(b"".join(pool.map(describe, sorted(shapes)))).hexdigest()[:16]


def legacy_fingerprint(source: WeightSource, config: ModelConfig) -> str:
    """What release 0.1.0 stored: a digest of two rows each of three query projections."""
    attention, layers = config.attention, config.attention_layers
    sizes = len(config.layers), attention.num_heads, config.hidden_size
    digest = hashlib.sha256(repr(sizes).encode())
    for layer in sorted({layers[0], layers[len(layers) // 2], layers[-1]}):
        scope = Weights(get=id, prefix=f"model.layers.{layer}.self_attn.")
        rows = slice(0, 2), slice(0, config.hidden_size)
        values = source.read(attention.projection(scope, "q"), rows, jnp.bfloat16)
        digest.update(np.asarray(values).tobytes())
    return digest.hexdigest()[:16]
