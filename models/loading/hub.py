"""Finds a checkpoint's files, in a folder or on the Hugging Face hub.

Files are fetched by name, as transformers does, because some mirrors of the hub serve a commit's
files but cannot list them.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, tqdm

from dsa_jax.errors import RefusalError
from dsa_jax.models.loading import file_names

_PARALLEL_DOWNLOADS = 8
_MAX_HEADER_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class Location:
    """A checkpoint whose small files are on disk. Its weights may still be on the hub."""

    folder: Path
    hub_id: str | None = None

    def fetch_weights(self, progress: bool) -> None:
        """Downloads the weight files that the checkpoint names, and no others."""
        if self.hub_id is None:
            return
        # A snapshot folder is named after its commit, so the weights match the checked config.
        commit = _Commit(self.hub_id, self.folder, progress)
        # A cached file settles the layout without a question to the hub.
        layouts = sorted(file_names.WEIGHT_LAYOUTS, key=lambda x: not (self.folder / x).exists())
        for name in layouts:
            if commit.fetch_if_present(name):
                _in_parallel(commit.fetch, file_names.files_named_by(self.folder / name))
                return
        raise RefusalError(
            f"{self.hub_id} has no {file_names.SAFETENSORS} or {file_names.SHARD_INDEX}, on the "
            "hub or, when offline, in the cache. Pickle weights can run code and are never loaded"
        )

    def preview_dtypes(self) -> dict[str, str]:
        """Each tensor's dtype, from the headers of safetensors files that are not downloaded yet.

        It is empty if there is nothing to download, or if a header cannot be read.
        """
        single, index = self.folder / file_names.SAFETENSORS, self.folder / file_names.SHARD_INDEX
        is_here = single.exists() or (self.folder / file_names.MANIFEST).exists()
        if self.hub_id is None or is_here or huggingface_hub.is_offline_mode():
            return {}
        commit = _Commit(self.hub_id, self.folder, progress=False)
        if not index.exists() and (dtypes := commit.read_dtypes(single.name)):
            return dtypes
        shards = file_names.files_named_by(index) if commit.fetch_if_present(index.name) else []
        if all((self.folder / name).exists() for name in shards):
            return {}
        headers = _in_parallel(commit.read_dtypes, shards)
        return {name: x for header in headers for name, x in header.items()} if all(headers) else {}


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Location:
    """Finds a folder, or fetches a hub model's small files.

    The weights wait, so that a model can be refused before its long download.
    """
    folder = Path(model).expanduser()
    if os.path.isdir(folder):
        if revision is not None:
            raise RefusalError(f"revision needs a hub id, and {folder} is a folder")
        return Location(folder)
    if os.path.exists(folder):
        raise RefusalError(f"{folder} is a file: give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        raise RefusalError(f"there is no folder {folder}, and a hub id looks like Qwen/Qwen3-8B")
    config = _download(model, file_names.CONFIG, revision, progress=False)
    if config is None:
        raise RefusalError(f"{model} is no folder, and the hub has no {file_names.CONFIG} for it")
    commit = _Commit(model, config.parent, progress=False)
    _in_parallel(commit.fetch_if_present, file_names.SMALL_FILES)
    _fetch_rare_files(commit)
    return Location(config.parent, model)


def _fetch_rare_files(commit: "_Commit") -> None:
    names = list(file_names.NAMED_TEMPLATES)
    if not (commit.folder / file_names.TOKENIZER).exists():
        names += file_names.VOCAB_AND_MERGES
    try:
        _in_parallel(commit.fetch_if_present, names)
    except RefusalError:
        # Release 0.1.0 never asked for these, and its caches must still load without a network.
        if not any((commit.folder / name).exists() for name in file_names.WEIGHT_LAYOUTS):
            raise


@dataclasses.dataclass(frozen=True)
class _Commit:
    """One commit of a hub repository, and its snapshot folder in the hub's cache."""

    hub_id: str
    folder: Path
    progress: bool

    def fetch(self, name: str) -> None:
        if _download(self.hub_id, name, self.folder.name, self.progress) is None:
            raise RefusalError(f"{self.hub_id} lists the file {name}, but does not have it")

    def fetch_if_present(self, name: str) -> bool:
        """Returns False only if the file is known to be absent. A network fault raises."""
        if (self.folder / name).exists():
            return True
        # The hub's library keeps the same marks, but only if the server's 404 names the commit.
        absent = self.folder.parents[1] / ".no_exist" / self.folder.name / name
        if absent.exists() or huggingface_hub.is_offline_mode():
            return False
        if _download(self.hub_id, name, self.folder.name, self.progress) is not None:
            return True
        if os.access(self.folder.parents[1], os.W_OK):
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
        return False

    def read_dtypes(self, name: str) -> dict[str, str]:
        """The dtypes in the header of a safetensors file, or none if it cannot be read."""
        url = huggingface_hub.hf_hub_url(self.hub_id, name, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes=0-{_MAX_HEADER_BYTES}"}
        data, session = b"", huggingface_hub.get_session()
        # Any fault is left for the download to report.
        with contextlib.suppress(Exception):
            # Streamed, because a mirror may ignore the range and send the whole file.
            with session.stream("GET", url, headers=headers, timeout=10) as response:
                for chunk in response.raise_for_status().iter_bytes(1 << 16):
                    data += chunk
                    end = 8 + int.from_bytes(data[:8], "little")
                    if len(data) >= min(end, _MAX_HEADER_BYTES):
                        break
            entries = json.loads(data[8:end])
            return {key: x["dtype"] for key, x in entries.items() if key != "__metadata__"}
        return {}


def _in_parallel[T](fetch: Callable[[str], T], names: Iterable[str]) -> list[T]:
    pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
    try:
        return list(pool.map(fetch, names))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # A failure does not wait for the rest.


class _HiddenBar(tqdm):
    __init__ = functools.partialmethod(tqdm.__init__, disable=True)


def _download(hub_id: str, name: str, revision: str | None, progress: bool) -> Path | None:
    """The file's path in the cache, or None if the hub answers that it has no such file."""
    bar = None if progress else _HiddenBar
    try:
        return Path(
            huggingface_hub.hf_hub_download(hub_id, name, revision=revision, tqdm_class=bar)
        )
    except errors.GatedRepoError:
        raise RefusalError(
            f"{hub_id} is gated: accept its terms on the hub, and set HF_TOKEN"
        ) from None
    except errors.RepositoryNotFoundError:
        raise RefusalError(
            f"{hub_id} is neither a folder nor a hub model that you can read: "
            "check the name, or set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise RefusalError(f"{hub_id} has no revision {revision!r}") from None
    # The hub's other errors come from whichever HTTP library it is built on.
    except Exception as error:
        if _is_404(error) or _is_404(error.__cause__):  # The library wraps a mirror's bare 404.
            return None
        reason = " ".join(str(error).split()) or type(error).__name__
        raise RefusalError(
            f"{hub_id} is no folder, and downloading its {name} failed: {reason}"
        ) from error


def _is_404(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
