"""The files that make up a checkpoint."""

from pathlib import Path, PurePosixPath

from dsa_jax.common.files import read_json
from dsa_jax.errors import RefusalError

CONFIG = "config.json"
# All but the weights. Each except the config is optional.
SMALL_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)

SAFETENSORS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
MANIFEST = "dsa-jax.json"  # Of a converted checkpoint.
# The first of these that a checkpoint has holds its weights, or lists the files that do.
WEIGHT_LAYOUTS = (MANIFEST, SAFETENSORS, SHARD_INDEX)


def files_named_by(path: Path) -> list[str]:
    """The weight files that a shard index or a manifest lists, relative to its folder."""
    if path.name == SAFETENSORS:
        return []
    key = "files" if path.name == MANIFEST else "weight_map"
    listing = read_json(path).get(key)
    if isinstance(listing, dict):
        names = list(listing if path.name == MANIFEST else listing.values())
        if all(map(_stays_inside, names)):
            return sorted(set(names))
    raise RefusalError(f"{path} is damaged: its {key} must name files in its own folder")


def _stays_inside(name: object) -> bool:
    if not isinstance(name, str) or not name or "\0" in name:
        return False
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts
