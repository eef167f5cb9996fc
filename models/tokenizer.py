"""Text to tokens and back, and chat messages to tokens."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from dsa_jax.common.files import read_text
from dsa_jax.errors import RefusalError
from dsa_jax.models.chat_template import ChatTemplate, Message


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        self._source = read_text(path)
        try:
            self._tokenizer = self._build()
        except Exception as error:  # The library raises nothing narrower.
            raise RefusalError(f"{path} is not a tokenizer: {error}") from None
        self._template = ChatTemplate(folder)
        self._plain: tokenizers.Tokenizer | None = None
        added = self._tokenizer.get_added_tokens_decoder()
        self._controls = {token.content: i for i, token in added.items() if token.special}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _build(self) -> tokenizers.Tokenizer:
        tokenizer = tokenizers.Tokenizer.from_str(self._source)
        # Settings left over from training would silently cut or pad a prompt.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str, bare: bool = False) -> list[int]:
        """`bare` leaves out what the tokenizer puts around a text, such as a first token."""
        return self._tokenizer.encode(_unicode(text), add_special_tokens=not bare).ids

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=not controls)

    def encode_chat(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> list[int]:
        """Only the template makes control tokens. One spelt out in a message stays text."""
        mark, hidden = secrets.token_hex(8), []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{mark}{len(hidden) - 1}{mark}"

        safe = _map_strings(messages, lambda text: self._control.sub(hide, text))
        prompt = _unicode(self._template.render(safe, variables))
        if not hidden:
            return self._tokenizer.encode(prompt, add_special_tokens=False).ids
        if self._plain is None:
            self._plain = self._build()
            self._plain.encode_special_tokens = True
        ids = []
        for piece in self._control.split(prompt):
            if piece in self._controls:
                ids.append(self._controls[piece])
            else:
                text = re.sub(rf"{mark}(\d+?){mark}", lambda match: hidden[int(match[1])], piece)
                ids += self._plain.encode(text, add_special_tokens=False).ids
        return ids


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RefusalError(f"the text is not valid Unicode at character {error.start}") from None
    return text


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(x, change) for x in value]
    return value
