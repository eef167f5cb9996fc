"""Reads a checkpoint's tokenizer files, in each layout that transformers has saved them in."""

import json
import logging
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import tokenizers

from dsa_jax.common.files import read_json, read_text
from dsa_jax.errors import RefusalError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
# Without a tokenizer.json, only the class says how text is split before it is merged.
_VOCAB_AND_MERGES_CLASSES = "Qwen2Tokenizer", "Qwen3_5Tokenizer", "GPT2Tokenizer"


def read_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json, with what older checkpoints keep in two files beside it."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if settings.get("added_tokens_decoder") is None:
        settings |= read_json(folder / "special_tokens_map.json", optional=True)
        settings["added_tokens"] = read_json(folder / "added_tokens.json", optional=True)
    return settings


def named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """The text of `eos_token`, `bos_token` and their like, by name."""
    extra = settings.get("extra_special_tokens")
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def load_tokenizer(folder: Path, settings: dict[str, Any]) -> "PreTrainedTokenizerFast":
    """The tokenizer that the files describe, with the tokens that only `settings` declares."""
    if (folder / "vocab.json").exists() and not (folder / "tokenizer.json").exists():
        backend = _from_vocab_and_merges(folder, settings)
    else:
        backend = _from_tokenizer_json(folder / "tokenizer.json")
    # Settings left over from training would silently cut or pad a prompt.
    backend.no_truncation()
    backend.no_padding()

    tokenizer_class = _import_transformers().PreTrainedTokenizerFast
    standard = tokenizer_class.SPECIAL_TOKENS_ATTRIBUTES
    named = {name: settings.get(name) or text for name, text in named_tokens(settings).items()}
    extra = [token for name, token in named.items() if name not in standard and token]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(settings.get(key), list):
            extra += settings[key]
    keywords: dict[str, Any] = {
        name: _added_token(folder, named[name], special=True)
        for name in standard
        if named.get(name)
    }
    keywords["extra_special_tokens"] = [_added_token(folder, x, special=True) for x in extra]
    special = {
        str(x) for x in (*keywords["extra_special_tokens"], *named_tokens(settings).values())
    }
    added = _declared_tokens(folder, settings, backend, special)
    return tokenizer_class(tokenizer_object=backend, added_tokens_decoder=added, **keywords)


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


def _from_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise RefusalError(f"{path} is not a tokenizer: {error}") from None


def _from_vocab_and_merges(folder: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    name = str(settings.get("tokenizer_class")).removesuffix("Fast")
    if name not in _VOCAB_AND_MERGES_CLASSES:
        raise RefusalError(
            f"{folder} has no tokenizer.json, and its vocab.json can be read only with a "
            f"tokenizer_class of {', '.join(_VOCAB_AND_MERGES_CLASSES)}, not {name}"
        )
    vocab = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").splitlines()
    merges = [line for line in lines if line and not line.startswith("#version")]
    empty = getattr(_import_transformers(), name)(
        add_prefix_space=bool(settings.get("add_prefix_space"))
    )
    description = json.loads(empty.backend_tokenizer.to_str())
    description["model"] |= {"vocab": vocab, "merges": merges}
    description["added_tokens"] = []
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(description))
    except Exception as error:  # The library raises nothing narrower.
        raise RefusalError(
            f"vocab.json and merges.txt in {folder} are not a tokenizer: {error}"
        ) from None


def _declared_tokens(
    folder: Path, settings: dict[str, Any], backend: tokenizers.Tokenizer, special: set[str]
) -> dict[int, tokenizers.AddedToken]:
    """The tokens of `added_tokens_decoder`, or else of added_tokens.json, by id."""
    declared = settings.get("added_tokens_decoder")
    if declared is None:
        # This older file has no flags, so it yields to tokenizer.json's entry for a token.
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        declared = {
            str(token_id): {"content": text, "special": text in special}
            for text, token_id in settings["added_tokens"].items()
            if text not in known
        }
    if not isinstance(declared, dict) or not all(key.isdecimal() for key in declared):
        raise RefusalError(
            f"added_tokens_decoder or added_tokens.json in {folder} must pair ids with tokens"
        )
    return {int(key): _added_token(folder, token) for key, token in declared.items()}


def _added_token(folder: Path, stored: Any, **overrides: bool) -> tokenizers.AddedToken:
    """A token that is stored as text, or as an object with `content` and flags."""
    fields = stored if isinstance(stored, dict) else {"content": stored}
    flags = {name: fields[name] for name in _TOKEN_FLAGS if fields.get(name) is not None}
    content = fields.get("content")
    if not isinstance(content, str) or not all(isinstance(x, bool) for x in flags.values()):
        raise RefusalError(
            f"the tokenizer's settings in {folder} have {stored!r} for a token: it must be "
            "text, or an object with 'content' and flags that are true or false"
        )
    return tokenizers.AddedToken(content, **(flags | overrides))
