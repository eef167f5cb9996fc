"""A sequence's text as it grows."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # What a decoder makes of part of a UTF-8 character.


class Text:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stop: Sequence[str]
    ) -> None:
        self.value = ""
        self.stop_found: str | None = None
        self._decode, self._stop = decode, stop
        # Tokens are decoded after a few earlier ones, as some decoders drop a leading space.
        self._context, self._done = max(len(prompt) - 4, 0), len(prompt)
        if decode(prompt[self._context :]).endswith(_INCOMPLETE):
            self._context = self._done

    def update(self, token_ids: Sequence[int], final: bool = False) -> None:
        """Takes in the tokens not yet seen, and cuts the text at the first stop string."""
        if self.stop_found is not None:
            return
        known = self._decode(token_ids[self._context : self._done])
        new = self._decode(token_ids[self._context :])[len(known) :]
        complete = new if final else new.rstrip(_INCOMPLETE)
        text = self.value + complete
        starts = [(text.find(s, max(len(self.value) - len(s), 0)), s) for s in self._stop]
        if found := [(start, s) for start, s in starts if start >= 0]:
            start, self.stop_found = min(found)
            self.value = text[:start]
        elif new and complete == new:
            self.value, self._context, self._done = text, self._done, len(token_ids)

    def settled(self) -> str:
        """The text without an end that may yet turn out to start a stop string."""
        text = self.value
        held = (n for s in self._stop for n in range(1, len(s)) if text.endswith(s[:n]))
        return text[: len(text) - max(held, default=0)]
