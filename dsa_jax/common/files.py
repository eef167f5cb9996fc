"""Reads text and JSON files, however an editor or a shell saved them, and writes atomically."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dsa_jax.errors import RefusalError


def encoding_of(start: bytes) -> str:
    """The encoding of a file with these first bytes: UTF-8, 16 or 32, with or without a BOM."""
    return json.detect_encoding(start)


def decode_text(data: bytes, origin: object) -> str:
    """`origin` names the data in errors."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise RefusalError(
            f"{origin} is not UTF-8 at byte {error.start}: save it as UTF-8"
        ) from None


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise RefusalError(f"cannot read {path}: {error.strerror}") from None


def parse_json(text: str, origin: object) -> Any:
    """Like `json.loads`, but a key that is repeated with another value is refused."""

    def without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content and content[key] != value:
                raise RefusalError(f"{origin} has {key!r} twice, with different values")
            content[key] = value
        return content

    try:
        return json.loads(text, object_pairs_hook=without_conflicts)
    except RefusalError:
        raise
    except RecursionError:
        raise RefusalError(f"{origin} is not valid JSON: it nests too deeply") from None
    except ValueError as error:  # Bad syntax, or an integer of thousands of digits.
        raise RefusalError(f"{origin} is not valid JSON: {error}") from None


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent gives an empty one."""
    if optional and not path.exists():
        return {}
    content = parse_json(read_text(path), path)
    if not isinstance(content, dict):
        raise RefusalError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a new path, at which to make a file or a folder that then replaces `path`.

    Whatever stops the process, `path` has either its old content or all of the new. It keeps its
    permissions, and a symbolic link stays one. A failure raises `OSError`.
    """
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=_partial_prefix(target), dir=target.parent) as folder:
        new = Path(folder, "new")  # Unlike the folder's, its permissions follow the umask.
        yield new
        if target.exists():
            shutil.copymode(target, new)
        for written in [*new.rglob("*"), new]:
            _sync(written)
        new.replace(target)
    _sync(target.parent)  # Or a power cut could undo the rename.


def remove_partial_writes(path: Path) -> None:
    """Removes what `atomic_write` left when it was killed. No other process may be writing."""
    target = path.resolve()
    for folder in target.parent.glob(glob.escape(_partial_prefix(target)) + "*"):
        shutil.rmtree(folder)


def _partial_prefix(target: Path) -> str:
    return f".{target.name}.partial-"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
