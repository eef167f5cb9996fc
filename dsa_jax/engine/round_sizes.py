"""Chooses how many of a draft's rows a step verifies.

A small batch waits for the weights, so its extra rows are nearly free. A large one pays for each
row, and a draft that is seldom accepted would slow it down.
"""

from collections.abc import Sequence

LARGE_BATCH = 32  # Sequences on one rank. A smaller batch always verifies the draft's whole block.
_SHORT_ROUND_ROWS = 4

# A step's time, in units of one read of the weights. Fitted to Qwen3-8B's shape on an H100.
_ROWS_PER_UNIT = 256
_CACHES_PER_UNIT = 96  # Sequences whose keys and values take as long to read.
_DRAFT_SHARE = 0.4  # What the draft's pass costs beside the target's, for as many rows.

_MEMORY = 0.8  # The weight that earlier rounds keep when another is counted.
_PROBE_GAPS = (64, 128, 256)  # Plain steps before a short round is tried again. The last repeats.


def possible_rows(block_size: int, sequences: int) -> list[int]:
    """The rows that each of this many sequences may get. 1 is a plain step, without the draft."""
    if sequences < LARGE_BATCH:
        return [block_size]
    return sorted({1, min(_SHORT_ROUND_ROWS, block_size), block_size})


def _step_time(sequences: int, rows: int, block_size: int) -> float:
    target = max(1, sequences * rows / _ROWS_PER_UNIT) + sequences / _CACHES_PER_UNIT
    draft = _DRAFT_SHARE * max(1, sequences * block_size / _ROWS_PER_UNIT)
    return target + draft if rows > 1 else target


class RoundSizes:
    """Its choices depend only on the order of its calls, so that a run can be repeated."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._accepted = self._rejected = 0.0  # A round rejects one proposal at most.
        self._probes = self._steps_to_probe = 0

    def next_rows(self, sequences: int) -> int:
        """The size that is expected to give the most tokens in a second."""
        sizes = possible_rows(self._block_size, sequences)
        chance = self._accepted / max(self._accepted + self._rejected, 1)

        def rate(rows: int) -> float:
            return sum(chance**i for i in range(rows)) / _step_time(sequences, rows, sizes[-1])

        best = max(sizes, key=rate)
        # Plain steps tell nothing of the draft, whose luck may have changed.
        return sizes[1] if best == 1 < len(sizes) and self._steps_to_probe == 0 else best

    def launched(self, rows: int) -> None:
        if rows == 1:
            self._steps_to_probe -= 1
        elif self._steps_to_probe == 0:
            self._steps_to_probe = _PROBE_GAPS[min(self._probes, len(_PROBE_GAPS) - 1)]
            self._probes += 1

    def count(self, accepted: Sequence[int], rows: int) -> None:
        """Takes in how many proposals each sequence of a finished round accepted."""
        self._accepted = _MEMORY * self._accepted + sum(accepted)
        self._rejected = _MEMORY * self._rejected + sum(n < rows - 1 for n in accepted)
