"""A folder's tensors, checked as a whole and then read a slice at a time."""

import functools
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.loading import orbax_files, safetensors_files
from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv
from dsa_jax.sharding.parameters import Index, Tensor

type Stored = safetensors_files.Mapped | orbax_files.Chunked

_EMBEDDING, _HEAD, _SCALES = "model.embed_tokens.weight", "lm_head.weight", "_scale_inv"


class Checkpoint:
    def __init__(
        self, folder: Path, config: ModelConfig, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        """Raises, before any tensor is read, unless the files hold exactly these tensors."""
        self._folder, self._block = folder, config.fp8_block
        files: Any = orbax_files if orbax_files.is_converted(folder) else safetensors_files
        self.tensors: dict[str, Stored] = {}
        for name, stored in files.find_tensors(folder).items():
            unused = config.delta is not None and name.startswith(("model.visual.", "mtp."))
            if unused or name.endswith("rotary_emb.inv_freq"):
                continue
            # Multimodal checkpoints, and early exports of Domino, nest their names.
            own = name.removeprefix("logit_head.").replace("model.language_model.", "model.", 1)
            if self.tensors.setdefault(own, stored) is not stored:
                raise RefusalError(f"{folder} has tensor {own} under two names")
        if config.tied and _HEAD in self.tensors:
            self.tensors.setdefault(_EMBEDDING, self.tensors.pop(_HEAD))
        needed = dict(shapes)
        for name, shape in shapes.items():
            stored = self._require(name, shape)
            if stored.dtype == "F8_E4M3":
                if self._block is None or len(shape) != 2:
                    raise RefusalError(f"tensor {name} is FP8, but config.json does not say how")
                needed[name + _SCALES] = tuple(map(cdiv, shape, self._block))
                self._require(name + _SCALES, needed[name + _SCALES])
        for name, stored in self.tensors.items():
            if name not in needed:
                raise RefusalError(
                    f"{stored.file} has tensor {name}, which config.json has no use for"
                )

    def _require(self, name: str, shape: tuple[int, ...]) -> Stored:
        if (stored := self.tensors.get(name)) is None:
            cure = ", and tie_word_embeddings is false" if name == _HEAD else ""
            raise RefusalError(f"{self._folder} has no tensor {name}{cure}")
        if stored.shape != shape:
            raise RefusalError(
                f"tensor {name} in {stored.file} has shape {list(stored.shape)}, "
                f"but config.json needs {list(shape)}"
            )
        if stored.dtype not in safetensors_files.DTYPES:
            raise RefusalError(
                f"tensor {name} in {stored.file} is {stored.dtype}, which is not supported"
            )
        return stored

    def read(self, tensor: Tensor, index: Index, dtype: DTypeLike) -> Float[Array, "..."]:
        part = self.tensors[tensor.name].read(index)
        if part.dtype == FP8 and self._block:
            scales = self.tensors[tensor.name + _SCALES].read((slice(None),) * 2)
            blocks = (np.r_[cut] // size for cut, size in zip(index, self._block, strict=True))
            return _dequantize(part, scales, *blocks, dtype=dtype)
        return jax.device_put(part.astype(dtype, copy=False))


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(
    part: Float[Array, "O I"],
    scales: Float[Array, "o i"],
    rows: Int[Array, " O"],
    columns: Int[Array, " I"],
    dtype: Any,
) -> Float[Array, "O I"]:
    return (part.astype(jnp.float32) * scales[rows][:, columns].astype(jnp.float32)).astype(dtype)


def random_tensor(tensor: Tensor, index: Index, dtype: DTypeLike) -> Float[Array, "..."]:
    """The same for a name in every run and on every mesh, and made on the device."""
    if len(tensor.shape) == 1:
        return jnp.ones(tensor.shape, dtype)[index]
    return _normal(np.uint32(zlib.crc32(tensor.name.encode())), tensor.shape, dtype)[index]


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: Array, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    return (0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.float32)).astype(dtype)
