"""What a model's reply holds, in the terms of no API. Each dialect renders these its own way."""

import dataclasses

from dsa_jax.outputs import FinishReason


@dataclasses.dataclass(frozen=True)
class Text:
    """More of the answer."""

    text: str


@dataclasses.dataclass(frozen=True)
class Reasoning:
    """More of the reasoning, which comes before all else."""

    text: str


@dataclasses.dataclass(frozen=True)
class Call:
    """More of the last tool call, or with a `name` the start of the next.

    A call's `arguments` add up to JSON, unless the reply's length limit cuts that call.
    """

    index: int
    name: str | None
    arguments: str


@dataclasses.dataclass(frozen=True)
class End:
    """The last event of a reply."""

    reason: FinishReason
    has_calls: bool


type Event = Text | Reasoning | Call | End
