"""A folder's tensors, checked as a whole and then read a slice at a time."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from dsa_jax.common.warn import warn
from dsa_jax.errors import RefusalError
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.loading import orbax_files, safetensors_files
from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv
from dsa_jax.sharding.parameters import Index, Parameter, Tensor

type StoredTensor = safetensors_files.MappedTensor | orbax_files.ChunkedTensor

_EMBEDDING, _HEAD, _SCALES = "model.embed_tokens.weight", "lm_head.weight", "_scale_inv"
_COMPARED_ROWS = 8192  # At a time.


class Checkpoint:
    """The tensors in a folder of safetensors or Orbax files, under the names that modules use.

    Attributes:
        tie_embeddings: The config's setting, unless the files hold a head that contradicts it.
    """

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._fp8_block = folder, config.fp8_block
        self.tensors = _find_tensors(folder, config)
        self.tie_embeddings = config.tie_embeddings
        if config.tie_embeddings and _HEAD in self.tensors:
            embedding = self.tensors.setdefault(_EMBEDDING, self.tensors[_HEAD])
            if _equal(embedding, self.tensors[_HEAD]):
                del self.tensors[_HEAD]
            else:  # As a merged LoRA leaves it. transformers unties them too.
                self.tie_embeddings = False
                warn(
                    f"{folder} has an {_HEAD} that differs from the embedding, so it is used, "
                    "although tie_word_embeddings is true"
                )

    def check(self, parameters: Iterable[Parameter]) -> None:
        """Refuses the files unless they hold exactly the tensors of these parameters."""
        needed = set()
        for tensor in (tensor for parameter in parameters for tensor in parameter.tensors):
            needed.add(tensor.name)
            if self._require(tensor.name, tensor.shape).dtype == "F8_E4M3":
                if self._fp8_block is None or len(tensor.shape) != 2:
                    raise RefusalError(
                        f"tensor {tensor.name} is FP8, but config.json does not say how"
                    )
                needed.add(scales := tensor.name + _SCALES)
                self._require(scales, tuple(map(cdiv, tensor.shape, self._fp8_block)))
        for name, stored in self.tensors.items():
            if name not in needed:
                raise RefusalError(
                    f"{stored.file} has tensor {name}, which config.json has no use for"
                )

    def _require(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self.tensors.get(name)
        if stored is None:
            reason = ", and tie_word_embeddings is false" if name == _HEAD else ""
            raise RefusalError(f"{self._folder} has no tensor {name}{reason}")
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
        """A slice of a tensor, on the default device. FP8 is scaled into `dtype`."""
        part = self.tensors[tensor.name].read(index)
        if part.dtype == FP8 and self._fp8_block:
            scales = self.tensors[tensor.name + _SCALES].read(np.s_[:, :])
            rows, columns = (
                np.arange(cut.start, cut.stop) // size
                for cut, size in zip(index, self._fp8_block, strict=True)
            )
            return _dequantize(part, scales, rows, columns, dtype=dtype)
        return jax.device_put(part.astype(dtype, copy=False))

    def sample(self, name: str, index: Index) -> Float[np.ndarray, "..."]:
        """A slice of a tensor as it is stored, on the host."""
        return self.tensors[name].read(index)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self.tensors.items()}


def _find_tensors(folder: Path, config: ModelConfig) -> dict[str, StoredTensor]:
    files: Any = orbax_files if orbax_files.is_converted(folder) else safetensors_files
    names, tensors, foreign = config.tensor_names, dict[str, StoredTensor](), []
    for name, stored in files.find_tensors(folder).items():
        # Old versions of transformers saved RoPE's frequencies.
        if name.startswith(names.ignored) or name.endswith("rotary_emb.inv_freq"):
            continue
        for prefix, replacement in names.renamed:
            if name.startswith(prefix):
                name = replacement + name.removeprefix(prefix)
        if not name.startswith(names.owned):
            foreign.append(name)
        elif tensors.setdefault(name, stored) is not stored:
            raise RefusalError(f"{folder} has tensor {name} under two names")
    if foreign:
        warn(
            f"{folder} has {len(foreign)} tensors outside the model, such as {foreign[0]}: "
            "they are not used"
        )
    return tensors


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or not a.shape or {a.dtype, b.dtype} - safetensors_files.DTYPES.keys():
        return False
    for first in range(0, a.shape[0], _COMPARED_ROWS):
        rows = (slice(first, min(first + _COMPARED_ROWS, a.shape[0])),)
        if not np.array_equal(a.read(rows).astype(np.float32), b.read(rows).astype(np.float32)):
            return False
    return True


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(
    part: Float[Array, "O I"],
    scales: Float[Array, "row_blocks column_blocks"],
    row_blocks: Int[Array, " O"],
    column_blocks: Int[Array, " I"],
    dtype: Any,
) -> Float[Array, "O I"]:
    scales = scales[row_blocks][:, column_blocks]
    return (part.astype(jnp.float32) * scales.astype(jnp.float32)).astype(dtype)
