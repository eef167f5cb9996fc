"""A folder's tensors, checked as a whole and then read a slice at a time."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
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
from dsa_jax.models.layers.fp8_format import Fp8Format
from dsa_jax.models.layers.ngram_table import NgramTable, NgramTableSpec
from dsa_jax.models.loading import fused_experts, orbax_files, safetensors_files, unused_tensors
from dsa_jax.models.loading.hub import Location
from dsa_jax.pallas_kernels.common.arrays import FP8, cdiv
from dsa_jax.pallas_kernels.matmul.contract import GROUP_SIZE
from dsa_jax.sharding.fp8_parameters import Scaled
from dsa_jax.sharding.parameters import Index, Parameter, Tensor

type StoredTensor = (
    safetensors_files.MappedTensor | orbax_files.ChunkedTensor | fused_experts.StoredPart
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SCALE_SUFFIXES = "_scale_inv", "_scale"  # Either multiplies, and tools differ in which they write.
_COMPARED_ROWS = 8192  # At a time.


class Checkpoint:
    """The tensors in a folder of safetensors or Orbax files, under the names that modules use.

    Attributes:
        tie_embeddings: The config's setting, unless the files hold a head that contradicts it.
        fp8: The config's format, with the names of the tensors that the files hold in it.
    """

    def __init__(self, folder: Path, config: ModelConfig) -> None:
        self._folder, self._table_specs = folder, config.tables
        self.tensors = _find_tensors(folder, config)
        self.tie_embeddings = config.tie_embeddings
        if config.tie_embeddings and HEAD in self.tensors:
            embedding = self.tensors.setdefault(EMBEDDING, self.tensors[HEAD])
            if _equal(embedding, self.tensors[HEAD]):
                del self.tensors[HEAD]
            else:  # As a merged LoRA leaves it. transformers unties them too.
                self.tie_embeddings = False
                warn(
                    f"{folder} has an {HEAD} that differs from the embedding, so it is used, "
                    "although tie_word_embeddings is true"
                )
        stored = tuple(sorted(name for name, x in self.tensors.items() if x.dtype == "F8_E4M3"))
        self.fp8 = dataclasses.replace(config.fp8, stored=stored) if config.fp8 else None

    def check(self, parameters: Iterable[Parameter]) -> None:
        """Refuses files that lack these parameters' tensors or a table, and drops all others."""
        needed = {name for spec in self._table_specs for name in self._check_table(spec)}
        for tensor in (tensor for parameter in parameters for tensor in parameter.tensors):
            needed.add(tensor.name)
            if self._require(tensor.name, tensor.shape).dtype == "F8_E4M3":
                if self.fp8 is None or len(tensor.shape) != 2:
                    raise RefusalError(
                        f"tensor {tensor.name} is FP8, but config.json does not say how"
                    )
                needed.add(scales := tensor.name + self.fp8.scale_suffix)
                self._require_scales(scales, tensor.name)
        self._drop_all_but(needed)

    def _drop_all_but(self, needed: set[str]) -> None:
        unused = [name for name in self.tensors if name not in needed]
        for name in unused:
            stored = self.tensors.pop(name)
            if unused_tensors.changes_a_used_module(name, needed) and not _adds_zero(name, stored):
                raise RefusalError(
                    f"{stored.file} has tensor {name}, which config.json does not explain, and "
                    "leaving it out would change the model"
                )
        if unused:
            warn(
                f"{self._folder} has {len(unused)} tensors that this config does not use, such as "
                f"{unused[0]}"
            )

    def _check_table(self, spec: NgramTableSpec) -> list[str]:
        """Returns the names of its tensors."""
        floats, dtypes = spec.shards, {self._require(x.name, x.shape).dtype for x in spec.shards}
        if len(dtypes) > 1:
            raise RefusalError(f"the shards of {spec.prefix}ngram_embedding differ in dtype")
        if dtypes == {"F8_E4M3"}:
            self._require(spec.scale.name, spec.scale.shape)
            floats.append(spec.scale)
        self._require(spec.multipliers.name, spec.multipliers.shape, {"I64"})
        for name, values in spec.layout.items():
            found = self._require(name, (len(values),), {"I64"}).read((slice(None),)).tolist()
            if found != list(values):
                raise RefusalError(f"tensor {name} is {found}, but config.json needs {[*values]}")
        return [*(x.name for x in floats), spec.multipliers.name, *spec.layout]

    @functools.cached_property
    def tables(self) -> dict[NgramTableSpec, NgramTable]:
        """The checked n-gram tables. They are read once, for all the meshes of an engine."""

        def whole(tensor: Tensor) -> np.ndarray:
            stored = self.tensors[tensor.name]
            assert not isinstance(stored, fused_experts.StoredPart)
            return stored.keep_on_host()

        def table(spec: NgramTableSpec) -> NgramTable:
            scale = float(whole(spec.scale)[0]) if spec.scale.name in self.tensors else 1.0
            return NgramTable(spec, list(map(whole, spec.shards)), whole(spec.multipliers), scale)

        return {spec: table(spec) for spec in self._table_specs}

    def _require_scales(self, scales: str, name: str) -> None:
        if scales not in self.tensors:
            raise RefusalError(f"{self._folder} has no tensor {scales}, and {name} is FP8")
        shape = tuple(map(cdiv, self.tensors[name].shape, self._block(name)))
        # Some tools leave out the axes of size 1, and some add more.
        found = self.tensors[scales].shape
        is_alike = [n for n in found if n != 1] == [n for n in shape if n != 1]
        wanted = found if len(found) != 2 and is_alike else shape
        self._require(scales, wanted, safetensors_files.SCALES)

    def _require(
        self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = safetensors_files.FLOATS
    ) -> StoredTensor:
        stored = self.tensors.get(name)
        if stored is None:
            reason = ", and tie_word_embeddings is false" if name == HEAD else ""
            raise RefusalError(f"{self._folder} has no tensor {name}{reason}")
        if stored.shape != shape:
            raise RefusalError(
                f"tensor {name} in {stored.file} has shape {list(stored.shape)}, "
                f"but config.json needs {list(shape)}"
            )
        if stored.dtype not in dtypes:
            raise RefusalError(
                f"tensor {name} in {stored.file} is {stored.dtype}, which is not supported"
            )
        return stored

    def read(self, tensor: Tensor, index: Index, dtype: DTypeLike) -> Float[Array, "..."]:
        """A slice of a tensor, on the default device. FP8 is scaled into `dtype`."""
        part = self.tensors[tensor.name].read(index)
        if part.dtype == FP8 and self.fp8:
            rows, columns = self._block_indices(tensor.name, index, steps=(1, 1))
            return _dequantize(part, self._scales(tensor.name), rows, columns, dtype=dtype)
        return jax.device_put(part.astype(dtype, copy=False))

    def holds_fp8(self, name: str, per_channel: bool) -> bool:
        """Whether `read_scaled` can give this tensor, with this kind of scale."""
        fp8 = self.fp8
        return bool(fp8 and fp8.is_fp8(name) and fp8.fits_matmul and fp8.per_channel == per_channel)

    def read_scaled(self, name: str, index: Index) -> Scaled:
        """Whole squares of an FP8 tensor and their scales, unchanged, on the default device."""
        assert self.fp8 is not None
        steps = (1, self.tensors[name].shape[1]) if self.fp8.per_channel else (GROUP_SIZE,) * 2
        scales = self._scales(name)[np.ix_(*self._block_indices(name, index, steps))]
        return Scaled(*jax.device_put((self.tensors[name].read(index), scales)))

    def _block(self, name: str) -> list[int]:
        """The rows and columns of an FP8 tensor that share a scale."""
        assert self.fp8 is not None
        return [n or size for n, size in zip(self.fp8.block, self.tensors[name].shape, strict=True)]

    def _block_indices(
        self, name: str, index: Index, steps: tuple[int, ...]
    ) -> list[Int[np.ndarray, " N"]]:
        """Along each axis of a slice, the block that every `step`-th element lies in."""
        cuts = zip(index, steps, self._block(name), strict=True)
        return [np.arange(cut.start, cut.stop, step) // size for cut, step, size in cuts]

    def _scales(self, name: str) -> Float[np.ndarray, "row_blocks column_blocks"]:
        assert self.fp8 is not None
        stored = self.tensors[name + self.fp8.scale_suffix]
        scales = stored.read(tuple(slice(0, n) for n in stored.shape)).astype(np.float32)
        return scales.reshape(tuple(map(cdiv, self.tensors[name].shape, self._block(name))))

    def sample(self, name: str, index: Index) -> Float[np.ndarray, "..."]:
        """A slice of a tensor as it is stored, on the host."""
        return self.tensors[name].read(index)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self.tensors.items()}


def open_checkpoint(location: Location, config: ModelConfig, progress: bool) -> Checkpoint:
    """Downloads the weights if need be. FP8 tensors without scales are refused before that."""
    if config.fp8:
        dtypes, names = location.preview_dtypes(), config.tensor_names
        tables = tuple(spec.prefix for spec in config.tables)  # Their shards share one scale.
        for name, dtype in dtypes.items():
            if names.rename(name).startswith(tables):
                continue
            is_owned = names.rename(name).startswith(names.owned)
            is_used = is_owned and not name.startswith(names.ignored)
            has_scales = any(name + suffix in dtypes for suffix in _SCALE_SUFFIXES)
            if dtype == "F8_E4M3" and name.endswith("weight") and is_used and not has_scales:
                scales = name + config.fp8.scale_suffix
                raise RefusalError(f"{location.hub_id} has no tensor {scales}, and {name} is FP8")
    location.fetch_weights(progress)
    return Checkpoint(location.folder, config)


def _find_tensors(folder: Path, config: ModelConfig) -> dict[str, StoredTensor]:
    files: Any = orbax_files if orbax_files.is_converted(folder) else safetensors_files
    names, tensors, foreign = config.tensor_names, dict[str, StoredTensor](), []
    in_files = files.find_tensors(folder)
    for name, stored in in_files.items():
        if name.startswith(names.ignored) or unused_tensors.is_derived(name):
            continue
        name = names.rename(name)
        if not name.startswith(names.owned):
            foreign.append(name)
            continue
        parts = fused_experts.parts(name, stored.shape)
        unfused = {own: fused_experts.StoredPart(stored, part) for own, part in parts.items()}
        for own, tensor in (unfused or {name: stored}).items():
            if tensors.setdefault(own, tensor) is not tensor:
                raise RefusalError(f"{folder} has tensor {own} under two names")
    if config.fp8:
        _check_fused_blocks(in_files, config.fp8)
        _rename_scales(tensors, config.fp8)
    if foreign:
        warn(
            f"{folder} has {len(foreign)} tensors outside the model, such as {foreign[0]}: "
            "they are not used"
        )
    return tensors


def _rename_scales(tensors: dict[str, StoredTensor], fp8: Fp8Format) -> None:
    """Gives the scales of FP8 tensors the format's own suffix."""
    for name in [name for name, stored in tensors.items() if stored.dtype == "F8_E4M3"]:
        for suffix in _SCALE_SUFFIXES:
            if name + suffix in tensors and name + fp8.scale_suffix not in tensors:
                tensors[name + fp8.scale_suffix] = tensors.pop(name + suffix)


def _check_fused_blocks(in_files: Mapping[str, StoredTensor], fp8: Fp8Format) -> None:
    """An expert's gate and up projection are read apart, so no block may span both."""
    block = fp8.block[0]
    for name, scales in in_files.items():
        fused = name.partition("_scale")[0]
        if block and fused != name and fused.endswith(".gate_up_proj") and fused in in_files:
            rows = in_files[fused].shape[1:2]
            if rows and rows[0] % (2 * block) and scales.shape[1:2] == (cdiv(rows[0], block),):
                raise RefusalError(
                    f"tensor {fused} has {rows[0]} rows, so a block of {block} spans the gate and "
                    "the up projection, which is not supported"
                )


def _adds_zero(name: str, stored: StoredTensor) -> bool:
    if not name.endswith(("bias", "zero_point")) or stored.dtype not in safetensors_files.FLOATS:
        return False
    return not stored.read(tuple(slice(0, n) for n in stored.shape)).astype(np.float32).any()


def _equal(a: StoredTensor, b: StoredTensor) -> bool:
    if a is b:
        return True
    if a.shape != b.shape or not a.shape or {a.dtype, b.dtype} - safetensors_files.FLOATS.keys():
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
    return (part.astype(jnp.float32) * scales).astype(dtype)
