"""What the scheduler hands to the executor."""

import dataclasses

from dsa_jax.engine.scheduler import Work
from dsa_jax.engine.shared_prefixes import Group


@dataclasses.dataclass(frozen=True)
class Step:
    """One forward pass. With both kinds of work it is a mixed step. Work is in order of replica.

    Attributes:
        round_rows: The rows of each decoding sequence. Above 1, they are a draft's round.
        groups: The decoding sequences that read their common prefix together.
        repeats: Above 1 it is a burst: this many decode steps of the same sequences, in a row.
    """

    prefill: list[Work] = dataclasses.field(default_factory=list)
    decode: list[Work] = dataclasses.field(default_factory=list)
    round_rows: int = 1
    groups: list[Group] = dataclasses.field(default_factory=list)
    repeats: int = 1

    @property
    def segments(self) -> list[list[Work]]:
        """The kinds of work that it has, in the order of `Bucket.segments`."""
        return [work for work in (self.prefill, self.decode) if work]

    @property
    def work(self) -> list[Work]:
        return self.prefill + self.decode
