"""A run's TOML file."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Any

from dsa_jax.common import checks
from dsa_jax.common.files import read_text
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.batch.openai_format import SAMPLING_FIELDS, Defaults
from dsa_jax.errors import RefusalError
from dsa_jax.models.sparse_config import SparseConfig
from dsa_jax.sampling_params import SamplingParams

_TABLES = "sampling", "chat_template_kwargs"


@dataclasses.dataclass(frozen=True)
class Settings:
    engine: EngineConfig
    defaults: Defaults


def load_settings(path: Path | None, keywords: dict[str, Any], given: Defaults) -> Settings:
    """`keywords` and `given` come from flags, which override the file."""
    stored = {} if path is None else _read(path)
    tables = [stored.pop(name, {}) | own for name, own in zip(_TABLES, given, strict=True)]
    if "model" not in stored | keywords:
        raise RefusalError("there is no model: give --model, or set model in --config")
    settings = Settings(EngineConfig(**stored | keywords), Defaults._make(tables))
    SamplingParams(**settings.defaults.sampling)
    return settings


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        stored = tomllib.loads(text)
        for name in stored.keys() & SAMPLING_FIELDS:
            raise RefusalError(f"{name} belongs under [sampling]")
        names = [*EngineConfig.model_fields, *_TABLES]
        checks.known_names("key", stored, names)
        for name in _TABLES:
            if not isinstance(stored.get(name, {}), dict):
                raise RefusalError(f"{name} must be a table, as in [{name}]")
        for name in stored.get("sampling", {}).keys() & names:
            raise RefusalError(f"{name} belongs above [sampling]")
        checks.known_names("key in [sampling]", stored.get("sampling", {}), SAMPLING_FIELDS)
        if isinstance(stored.get("sparse"), dict):
            stored["sparse"] = SparseConfig(**stored["sparse"])
    except (ValueError, RecursionError) as error:
        raise RefusalError(f"{path}: {error}") from None
    for name in ("model", "draft", "sparse"):
        # A path starts from the file's folder. A model that is not there is a hub id.
        if isinstance(value := stored.get(name), str) and value:
            beside = path.parent / Path(value).expanduser()
            if name == "sparse" or beside.exists() or value.startswith("."):
                stored[name] = str(beside)
    return stored
