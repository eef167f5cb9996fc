"""What the scheduler hands to the executor."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from dsa_jax.engine.sequence import Sequence
from dsa_jax.runtime.buckets import Bucket


class Work(NamedTuple):
    """The positions `[start, end)` of a sequence, to compute in one step or burst.

    Only the device knows where a draft's round starts. Its rows lie somewhere within these.
    """

    sequence: Sequence
    start: int
    end: int
    emits: bool = True  # It reaches the sequence's newest token, and so yields the next.
    steps: int = 1  # It takes part in this many of a burst's last steps.
    state_source: int | None = None  # The entry that holds its state at `start`, if not its seat.
    snapshots: tuple[tuple[int, int], ...] = ()  # Positions, and the entries that keep their state.


class Group(NamedTuple):
    """Decoding sequences whose first `length` positions lie in the same pages."""

    members: list[Sequence]
    length: int


@dataclasses.dataclass(frozen=True)
class Step:
    """One forward pass, or a *burst* of several that only decode. Work is in order of replica.

    Attributes:
        groups: The decoding sequences that read their common prefix together.
    """

    bucket: Bucket
    prefill: list[Work] = dataclasses.field(default_factory=list)
    decode: list[Work] = dataclasses.field(default_factory=list)
    groups: list[Group] = dataclasses.field(default_factory=list)

    @property
    def work(self) -> list[Work]:
        return self.prefill + self.decode

    def runs(self) -> Iterator[tuple["Step", int]]:
        """The parts of a burst in which the same sequences decode, each with its steps."""
        lengths = sorted({work.steps for work in self.work}, reverse=True)
        for longest, next_longest in zip(lengths, [*lengths[1:], 0], strict=True):
            decode = [work for work in self.decode if work.steps >= longest]
            yield dataclasses.replace(self, decode=decode), longest - next_longest
