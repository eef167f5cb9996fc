"""Chooses how many of a draft's rows a step verifies.

A small batch waits for the weights, so its extra rows are nearly free. A large one pays for each
row, and a draft that is seldom accepted would slow it down.
"""

from collections.abc import Mapping, Sequence

_MEMORY = 0.8  # The weight that earlier rounds keep when another is counted.
_PROBE_GAPS = (64, 128, 256)  # Steps without the draft before it is tried again. The last repeats.


class RoundSizes:
    """Tracks how often proposals are accepted. It reads no clock, so that a run can be repeated."""

    def __init__(self) -> None:
        self._accepted = self._rejected = 0.0  # A round rejects one proposal at most.
        self._probes = self._steps_to_probe = 0

    def choose(self, seconds: Mapping[int, float]) -> int:
        """Of these sizes, each with its step's time, the one with the most tokens a second."""
        chance = self._accepted / max(self._accepted + self._rejected, 1)
        best = max(seconds, key=lambda rows: sum(chance**i for i in range(rows)) / seconds[rows])
        # A step without the draft tells nothing of it, and its luck may have changed.
        if best == 1 and self._steps_to_probe <= 0:
            return min((rows for rows in seconds if rows > 1), default=1)
        return best

    def launched(self, rows: int, steps: int = 1) -> None:
        if rows == 1:
            self._steps_to_probe -= steps
        elif self._steps_to_probe <= 0:
            self._steps_to_probe = _PROBE_GAPS[min(self._probes, len(_PROBE_GAPS) - 1)]
            self._probes += 1

    def count(self, accepted: Sequence[int], rows: int) -> None:
        """Takes in how many proposals each sequence of a finished round accepted."""
        self._accepted = _MEMORY * self._accepted + sum(accepted)
        self._rejected = _MEMORY * self._rejected + sum(n < rows - 1 for n in accepted)
