"""A converted checkpoint: whole tensors under their Hugging Face names, in an Orbax folder.

Nothing in it depends on a mesh. Orbax writes zarr3 arrays into an OCDBT store, and TensorStore
reads any slice of one.
"""

import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorstore

from dsa_jax.common import checks
from dsa_jax.common.files import atomic_write, read_json
from dsa_jax.errors import RefusalError
from dsa_jax.models.loading.file_names import MANIFEST, small_files_in
from dsa_jax.models.loading.safetensors_files import DTYPES
from dsa_jax.sharding.parameters import Index

WEIGHTS = "weights"
_FORMAT, _VERSION = "dsa-jax checkpoint", 1
_CHUNK_BYTES = 4 << 20  # A slice is read in whole chunks.


class ChunkedTensor(NamedTuple):
    """A tensor in an Orbax folder."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def read(self, index: Index) -> np.ndarray:
        base = {"driver": "file", "path": f"{self.file.resolve()}/"}
        store = {"driver": "ocdbt", "base": base, "path": f"{self.name}/"}
        # By default, a chunk that is missing reads as zeros.
        spec = {"driver": "zarr3", "kvstore": store, "fill_missing_data_reads": False}
        try:
            array = tensorstore.open(
                spec, read=True, dtype=np.dtype(DTYPES[self.dtype]), shape=self.shape
            ).result()
            return array[index].read().result()
        except ValueError as error:
            raise RefusalError(
                f"tensor {self.name} in {self.file} is damaged ({str(error).split(' [')[0]}): "
                "convert the model again"
            ) from None

    def keep_on_host(self) -> np.ndarray:
        """All of it, in this process's memory."""
        return self.read(tuple(slice(0, n) for n in self.shape))


def is_converted(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def find_tensors(folder: Path) -> dict[str, ChunkedTensor]:
    """Reads the manifest, and checks that every file in it is there in full."""
    path = folder / MANIFEST
    manifest = read_json(path)
    if manifest.get("format") != _FORMAT:
        raise RefusalError(f"{path}: the format is {manifest.get('format')!r}, not {_FORMAT!r}")
    if (version := checks.integer(f"{path}: version", manifest.get("version"))) > _VERSION:
        raise RefusalError(f"{path}: version {version} needs a newer dsa-jax")
    try:
        for name, size in manifest["files"].items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise RefusalError(f"{folder / name} is missing or incomplete: copy it again")
        return {
            name: ChunkedTensor(folder / WEIGHTS, name, entry["dtype"], tuple(entry["shape"]))
            for name, entry in manifest["tensors"].items()
        }
    except (KeyError, TypeError, AttributeError):
        raise RefusalError(f"{path} is damaged: convert the model again") from None


def check_output(output: Path) -> None:
    """Refuses a path at which a conversion would replace something."""
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise RefusalError(f"{output} exists already: give a new or empty folder")


def write(
    source: Path, tensors: Mapping[str, Any], output: Path, report: Callable[[int], None]
) -> None:
    """Converts `tensors`, and copies the small files of `source`. `report` gets the values done."""
    try:
        output.resolve().parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(output) as folder:
            _save_weights(folder / WEIGHTS, tensors, report)
            for marker in folder.glob(f"{WEIGHTS}/commit_success.txt"):
                marker.write_text("Committed.\n")  # Orbax names the temporary folder in it.
            weights = sorted(x for x in folder.rglob("*") if x.is_file())
            for name in small_files_in(source):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, folder / name)
            manifest = {
                "format": _FORMAT,
                "version": _VERSION,
                "tensors": {n: {"dtype": x.dtype, "shape": x.shape} for n, x in tensors.items()},
                "files": {x.relative_to(folder).as_posix(): x.stat().st_size for x in weights},
            }
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        reason = getattr(error, "strerror", None) or str(error).split(" [")[0]
        raise RefusalError(f"cannot write {output}: {reason}") from None


def _save_weights(folder: Path, tensors: Mapping[str, Any], report: Callable[[int], None]) -> None:
    import orbax.checkpoint as ocp  # Late, since it takes seconds.

    class Unread:
        def __init__(self, stored: Any) -> None:
            self.stored = stored

    class OneAtATime(ocp.type_handlers.NumpyHandler):
        """Reads and writes one tensor at a time. Orbax would hold the whole model in memory."""

        async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> list[Any]:
            done = 0
            for value, info, arguments in zip(values, infos, args, strict=True):
                shape = value.stored.shape
                array = value.stored.read(tuple(slice(0, n) for n in shape))
                for future in await super().serialize([array], [info], [arguments]):
                    future.result()
                report(done := done + math.prod(shape))
            return []

        def memory_size(self, values: Sequence[Any]) -> list[tuple[int, int]]:
            return [(0, 0)] * len(values)

    registry = ocp.type_handlers.create_type_handler_registry(
        (Unread, OneAtATime()), (jax.Array, ocp.type_handlers.get_type_handler(jax.Array))
    )
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=True, use_zarr3=True, use_compression=False, type_handler_registry=registry
    )
    chunks = dict.fromkeys(tensors, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    tree = {name: Unread(stored) for name, stored in tensors.items()}
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, args=ocp.args.PyTreeSave(tree, save_args=chunks))
