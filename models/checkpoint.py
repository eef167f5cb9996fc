"""Tensors from safetensors files, checked as a whole and then read one at a time."""

import functools
import json
import math
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsa_jax.models import checks
from dsa_jax.models.config import ModelConfig
from dsa_jax.models.qwen3 import tensor_shapes
from dsa_jax.pallas_kernels.arrays import FP8, cdiv

_DTYPES: dict[str, Any] = {
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": FP8,
}
_EMBEDDING, _HEAD, _SCALES = "model.embed_tokens.weight", "lm_head.weight", "_scale_inv"


class _Stored(NamedTuple):
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> np.ndarray:
        size = math.prod(self.shape)
        return np.fromfile(self.file, _DTYPES[self.dtype], size, offset=self.offset).reshape(
            self.shape
        )


class Checkpoint:
    def __init__(self, folder: Path, config: ModelConfig) -> None:
        """Raises, before any tensor is read, unless the files hold exactly this model."""
        self._folder, self._block = folder, config.fp8_block
        self._tensors: dict[str, _Stored] = {}
        for file in _weight_files(folder):
            for name, stored in _read_header(file).items():
                if (first := self._tensors.setdefault(name, stored)) is not stored:
                    raise ValueError(f"tensor {name} is in both {first.file} and {file}")
        if config.tied and _HEAD in self._tensors:
            self._tensors.setdefault(_EMBEDDING, self._tensors.pop(_HEAD))
        needed = tensor_shapes(config)
        for name, shape in list(needed.items()):
            stored = self._require(name, shape)
            if stored.dtype == "F8_E4M3":
                if self._block is None or len(shape) != 2:
                    raise ValueError(f"tensor {name} is FP8, but config.json does not say how")
                needed[name + _SCALES] = tuple(map(cdiv, shape, self._block))
                self._require(name + _SCALES, needed[name + _SCALES])
        for name, stored in self._tensors.items():
            if name not in needed and not name.endswith("rotary_emb.inv_freq"):
                raise ValueError(
                    f"{stored.file} has tensor {name}, which config.json has no use for"
                )

    def _require(self, name: str, shape: tuple[int, ...]) -> _Stored:
        if (stored := self._tensors.get(name)) is None:
            cure = ", and tie_word_embeddings is false" if name == _HEAD else ""
            raise ValueError(f"{self._folder} has no tensor {name}{cure}")
        if stored.shape != shape:
            raise ValueError(
                f"tensor {name} in {stored.file} has shape {list(stored.shape)}, "
                f"but config.json needs {list(shape)}"
            )
        if stored.dtype not in _DTYPES:
            raise ValueError(
                f"tensor {name} in {stored.file} is {stored.dtype}, which is not supported"
            )
        return stored

    def read(self, name: str, dtype: DTypeLike) -> Float[Array, "..."]:
        tensor = self._tensors[name].read()
        if tensor.dtype == FP8 and self._block:
            scales = self._tensors[name + _SCALES].read()
            return _dequantize(tensor, scales, self._block, dtype)
        return jax.device_put(tensor.astype(dtype, copy=False))


@functools.partial(jax.jit, static_argnames=("block", "dtype"))
def _dequantize(
    tensor: Float[Array, "O I"], scales: Float[Array, "o i"], block: tuple[int, int], dtype: Any
) -> Float[Array, "O I"]:
    scales = scales.astype(jnp.float32).repeat(block[0], 0).repeat(block[1], 1)
    return (tensor.astype(jnp.float32) * scales[: tensor.shape[0], : tensor.shape[1]]).astype(dtype)


def random_tensor(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "..."]:
    """The same for a name in every run, and made on the device."""
    if len(shape) == 1:
        return jnp.ones(shape, dtype)
    return _normal(np.uint32(zlib.crc32(name.encode())), shape, dtype)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(seed: Array, shape: tuple[int, ...], dtype: Any) -> Float[Array, "..."]:
    return (0.02 * jax.random.normal(jax.random.key(seed), shape, jnp.float32)).astype(dtype)


def _weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if index.exists():
        files = checks.read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in files.values()
        ):
            raise ValueError(f"{index} needs a weight_map from tensors to files in its own folder")
        return [folder / name for name in sorted(set(files.values()))]
    if any(folder.glob("model-*.safetensors")):
        raise ValueError(f"{folder} has shards, but no {index.name}")
    pickles = sorted(x.name for x in folder.iterdir() if x.suffix in (".bin", ".pt", ".pth"))
    raise ValueError(
        f"{folder} has no {single.name}. Pickle weights ({(pickles or ['.bin'])[0]}) can run code "
        "and are never loaded: convert them to safetensors"
    )


def _read_header(file: Path) -> dict[str, _Stored]:
    try:
        # The library checks the file. Its NumPy reader knows no FP8, so the bytes are read here.
        with file.open("rb") as stream, safetensors.safe_open(file, "numpy") as checked:
            size = int.from_bytes(stream.read(8), "little")
            header, names = json.loads(stream.read(size)), checked.keys()
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror or error}") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged or incomplete ({error}): fetch it again") from None
    entries = ((name, header[name]) for name in names)
    return {
        name: _Stored(
            file, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
        )
        for name, entry in entries
    }
