"""Reads a checkpoint's tokenizer files, in each layout that transformers has saved them in."""

import json
import logging
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pydantic
import tokenizers

from dsa_jax.common.files import read_json, read_text
from dsa_jax.errors import RefusalError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Without a tokenizer.json, only the class says how text is split before it is merged.
_VOCAB_AND_MERGES_CLASSES = "Qwen2Tokenizer", "Qwen3_5Tokenizer", "GPT2Tokenizer"


class _Token(pydantic.BaseModel):
    content: str


class _AddedTokens(pydantic.BaseModel):
    added_tokens_decoder: dict[int, _Token] | None = None
    added_tokens: dict[str, int] = {}


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what older checkpoints keep in two files beside it."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if settings.get("added_tokens_decoder") is None:
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
        settings["added_tokens"] = read_json(folder / "added_tokens.json", optional=True)
    try:
        _AddedTokens.model_validate(settings)  # transformers would skip a damaged entry.
    except pydantic.ValidationError as errors:
        raise RefusalError(
            f"added_tokens_decoder or added_tokens.json in {folder} must pair ids with tokens, and "
            f"have text for a token's content, not {errors.errors()[0]['input']!r}"
        ) from None
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of `eos_token`, `bos_token` and their like, by name."""
    extra = settings.get("extra_special_tokens")
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def load_tokenizer(folder: Path, settings: dict[str, Any]) -> "PreTrainedTokenizerFast":
    """The tokenizer that the files describe, with the tokens that only `settings` declares.

    transformers reads only plain UTF-8, and obeys settings that would change a prompt's ids. So it
    loads a copy of the files, whose settings only name tokens.
    """
    files = {"tokenizer_config.json": json.dumps(_token_settings(settings))}
    keywords: dict[str, Any] = {}
    added = settings.get("added_tokens", {})
    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        class_name = _vocab_and_merges_class(folder, settings)
        files |= {name: read_text(folder / name) for name in ("vocab.json", "merges.txt")}
        keywords["add_prefix_space"] = bool(settings.get("add_prefix_space"))
    else:
        class_name, backend = "PreTrainedTokenizerFast", _read_backend(folder / "tokenizer.json")
        keywords["tokenizer_object"] = backend
        # added_tokens.json has no flags, so it yields to tokenizer.json's entry for a token.
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        added = {text: token_id for text, token_id in added.items() if text not in known}
    files["added_tokens.json"] = json.dumps(added)

    tokenizer_class = getattr(_import_transformers(), class_name)
    with tempfile.TemporaryDirectory() as copy:
        for name, text in files.items():
            Path(copy, name).write_text(text, encoding="utf-8")
        try:
            tokenizer = tokenizer_class.from_pretrained(copy, **keywords)
        except Exception as error:  # The libraries raise nothing narrower.
            raise RefusalError(f"the tokenizer's files in {folder} are damaged: {error}") from None
    tokenizer.name_or_path = str(folder)
    return tokenizer


def read_chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """The source of each chat template, by name. Most checkpoints have only "default"."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    stored = settings.get("chat_template")
    if stored is None:
        stored = read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if stored is None:
        return {}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(source, str) for source in templates.values()):
        raise RefusalError(
            f"the chat template of {folder} must be text, or a list of names and templates"
        )
    return templates


def _import_transformers() -> ModuleType:
    """Imports transformers without its notice that PyTorch is missing, which is no fault here."""

    def is_worth_showing(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_worth_showing)
    try:
        import transformers
    finally:
        logger.removeFilter(is_worth_showing)
    return transformers


def _token_settings(settings: dict[str, Any]) -> dict[str, Any]:
    def special(token: Any) -> Any:
        return (
            token | {"__type": "AddedToken", "special": True} if isinstance(token, dict) else token
        )

    named = {name: settings.get(name) or x for name, x in named_tokens(settings).items() if x}
    kept = {name: special(token) for name, token in named.items()}
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    kept["extra_special_tokens"] = [
        special(x) for own in lists if isinstance(own, list) for x in own
    ]
    if settings.get("added_tokens_decoder") is not None:
        kept["added_tokens_decoder"] = settings["added_tokens_decoder"]
    return kept


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise RefusalError(f"{path} is not a tokenizer: {error}") from None
    # Settings left over from training would silently cut or pad a prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _vocab_and_merges_class(folder: Path, settings: dict[str, Any]) -> str:
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if name not in _VOCAB_AND_MERGES_CLASSES:
        raise RefusalError(
            f"{folder} has no tokenizer.json, and its vocab.json can be read only with a "
            f"tokenizer_class of {', '.join(_VOCAB_AND_MERGES_CLASSES)}, not {name}"
        )
    return name
