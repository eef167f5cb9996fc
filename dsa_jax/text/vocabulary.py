"""What a tokenizer's tokens are as bytes, and how few of them a text can need."""

import functools
import json
import re
from typing import Any

import tokenizers

# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

_NON_ASCII = frozenset(range(128, 256))
_NFC_SHRINKS_BY = 4  # At worst, seven bytes compose into two.


def encode_text(
    backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool = False
) -> list[int]:
    """A text's ids. Unlike `backend.encode`, it lets other threads run in the meantime."""
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


class Vocabulary:
    """Answers questions about bytes that `tokenizers` has no call for."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._added = {i: x.content for i, x in backend.get_added_tokens_decoder().items()}
        self._decoders = {step["type"] for step in _steps(backend.decoder)}

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token stands for in the middle of a text. Empty for an unknown id."""
        if token_id in self._added:
            return self._added[token_id].encode()
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoders and all(char in _BYTE_OF for char in token):
            return bytes(_BYTE_OF[char] for char in token)
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._backend.decoder is None:
            return token.encode()
        # After another token, as some decoders drop a leading space.
        return self._backend.decoder.decode(["a", token]).removeprefix("a").encode()

    def fewest_tokens(self, text: bytes) -> int:
        """A lower bound on the tokens of a UTF-8 text, from its length alone."""
        counted = len(text.translate(None, self._droppable_bytes))
        if self._composes and not text.isascii():
            # Composing can also turn a byte that counts into one that is dropped.
            can_vanish = not _NON_ASCII.isdisjoint(self._droppable_bytes)
            counted = 0 if can_vanish else counted // _NFC_SHRINKS_BY
        return -(-counted // self._longest_token)

    @functools.cached_property
    def _composes(self) -> bool:
        return any(step["type"] == "NFC" for step in _steps(self._backend.normalizer))

    @functools.cached_property
    def _byte_level(self) -> bool:
        return any(step["type"] == "ByteLevel" for step in _steps(self._backend.pre_tokenizer))

    @functools.cached_property
    def _longest_token(self) -> int:
        """The most bytes of text that one token can cover."""
        tokens = self._backend.get_vocab(with_added_tokens=False)
        lengths = [len(token if self._byte_level else token.encode()) for token in tokens]
        return max(lengths + [len(text.encode()) for text in self._added.values()], default=1)

    @functools.cached_property
    def _droppable_bytes(self) -> bytes:
        """The bytes of which a run of any length may yield one token, or none."""
        backend, model = self._backend, self._backend.model
        steps = _steps(backend.normalizer) + _steps(backend.pre_tokenizer)
        if not isinstance(model, tokenizers.models.BPE) or not all(map(_keeps_all_text, steps)):
            return bytes(range(256))
        if self._byte_level:
            spellings = {byte: char for char, byte in _BYTE_OF.items()}
        elif model.byte_fallback:
            spellings = {byte: f"<0x{byte:02X}>" for byte in range(256)}
        else:
            return bytes(range(256))
        dropped = {byte for byte, token in spellings.items() if model.token_to_id(token) is None}
        if any(x.lstrip or x.rstrip for x in backend.get_added_tokens_decoder().values()):
            # Such a token swallows the white space beside it, which need not be ASCII.
            dropped |= _NON_ASCII | set(b" \t\n\v\f\r")
        return bytes(dropped)


def _steps(component: Any) -> list[dict[str, Any]]:
    """The settings of each step of a normalizer, a pre-tokenizer or a decoder."""

    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        if step["type"] != "Sequence":
            return [step]
        [children] = (value for value in step.values() if isinstance(value, list))
        return [leaf for child in children for leaf in flatten(child)]

    # A component pickles itself as its entry in tokenizer.json.
    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _keeps_all_text(step: dict[str, Any]) -> bool:
    """Whether a step of normalizing or pre-tokenizing is known to delete nothing."""
    if step["type"] in ("Split", "Punctuation"):
        return step["behavior"] != "Removed"
    if step["type"] == "Replace":
        old = step["pattern"].get("String")
        return old is not None and len(step["content"].encode()) >= len(old.encode())
    return step["type"] in ("ByteLevel", "Digits", "Metaspace", "NFC", "Prepend")
