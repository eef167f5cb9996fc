"""Splits a reply into the reasoning between Qwen's `<think>` tags, and the answer after it."""

from collections.abc import Sequence

from dsa_jax.text.piece_reader import PieceReader, Read
from dsa_jax.text.tokenizer import Tokenizer

THINK_START, THINK_END = "<think>", "</think>"
_LAST_TOKENS = 16  # Enough for a tag and some newlines, even at a byte a token.


def last_think_tag(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> str | None:
    """`<think>` or `</think>`, if the prompt ends with one. The first opens the reasoning."""
    end = tokenizer.decode(prompt_ids[-_LAST_TOKENS:], skip_special_tokens=False).rstrip()
    return next(filter(end.endswith, (THINK_START, THINK_END)), None)


class ReasoningParser:
    """Parses one reply. The newlines that the templates put around the tags are left out."""

    def __init__(self, opened_by_prompt: bool) -> None:
        self._reader = PieceReader()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._parser = self._parse(opened_by_prompt)

    def feed(self, piece: str, is_last: bool) -> tuple[str, str]:
        """What the next piece of the reply adds to the reasoning, and to the answer."""
        self._reader.feed(piece, is_last)
        next(self._parser, None)
        added = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return added

    def _parse(self, opened_by_prompt: bool) -> Read[None]:
        reader = self._reader
        if opened_by_model := (yield from reader.accept(THINK_START)):
            yield from reader.accept("\n")
        if opened_by_prompt or opened_by_model:
            yield from reader.until("\n" + THINK_END, THINK_END, sink=self._reasoning.append)
            yield from reader.accept("\n")
            yield from reader.accept("\n")
        yield from reader.rest(self._answer.append)
