"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json", "dsa-jax.json", "weights/*"]


@dataclasses.dataclass(frozen=True)
class Location:
    folder: Path  # Holds at least the config and the tokenizer.
    hub_id: str | None = None

    def fetch_weights(self, progress: bool) -> None:
        if self.hub_id is not None:
            # A snapshot is named by its commit, so the weights match the config that was checked.
            _download(self.hub_id, _WEIGHT_FILES, progress, revision=self.folder.name)


def locate(model: str | os.PathLike[str], keyword: str = "model") -> Location:
    """Fetches only the small files, so that a model can be refused before its long download."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ValueError(f"{keyword} must be a hub id or a folder, not {model!r}")
    folder = Path(model).expanduser()
    if os.path.isdir(folder):
        return Location(folder)
    if os.path.exists(folder):
        raise ValueError(f"{folder} is a file: give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise ValueError(f"there is no folder {folder}, and a hub id looks like Qwen/Qwen3-8B")
    return Location(_download(model, SMALL_FILES, progress=False), model)


class _Silent(tqdm):
    __init__ = functools.partialmethod(tqdm.__init__, disable=True)


def _download(hub_id: str, files: list[str], progress: bool, **options: Any) -> Path:
    try:
        bar = None if progress else _Silent
        return Path(
            huggingface_hub.snapshot_download(
                hub_id, allow_patterns=files, tqdm_class=bar, **options
            )
        )
    except errors.RepositoryNotFoundError:
        raise ValueError(
            f"{hub_id} is neither a folder nor a hub model that you can read: "
            "check the name, or set HF_TOKEN"
        ) from None
    # The hub's errors come from whichever HTTP library it is built on.
    except Exception as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"{hub_id} is no folder, and downloading it failed: {reason}") from error
