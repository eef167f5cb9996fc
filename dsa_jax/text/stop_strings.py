"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Iterable, Sequence


class StopScanner:
    """Keeps only the end of the text that could start a stop string.

    A piece therefore costs no more when the text is long, or when the stop strings are.
    """

    def __init__(self, stop: Sequence[str]) -> None:
        self._stop = stop
        self._held = ""
        self._places: list[int] = []

    @property
    def held_from(self) -> int | None:
        """The place of the first character that may yet turn out to start a stop string."""
        return self._places[0] if self._places else None

    def feed(self, piece: str, places: Iterable[int]) -> list[tuple[int, str]]:
        """The place and text of each stop string that `piece` completes.

        `places` says where each character of `piece` is, in terms of the caller's choosing.
        """
        text = self._held + piece
        self._places += places
        # One that lies wholly in the held text was completed by an earlier piece.
        starts = ((text.find(x, max(len(self._held) - len(x) + 1, 0)), x) for x in self._stop)
        found = [(self._places[start], stop) for start, stop in starts if start >= 0]
        start = 0
        while start < len(text) and not self._starts_a_stop(text[start:]):
            start += 1
        self._held = text[start:]
        del self._places[:start]
        return found

    def _starts_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stop)
