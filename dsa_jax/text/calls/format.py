"""What a format of tool calls provides, and what it writes a call to."""

import dataclasses
import re
from collections.abc import Callable, Mapping

from dsa_jax.text.piece_reader import PieceReader, Read, Sink
from dsa_jax.text.tool_schemas import Schema


@dataclasses.dataclass(frozen=True)
class CallWriter:
    """Takes one call as it is read.

    Attributes:
        schemas: The JSON schema of the parameters of each tool on offer, by its name.
        start: Takes the call's name, once.
        add: Then takes its arguments in pieces. They add up to JSON, unless a limit cut them.
        is_well_formed: A grammar wrote the call, so no tag is missing, whatever a value holds.
    """

    schemas: Mapping[str, Schema]
    start: Sink
    add: Sink
    is_well_formed: bool = False


@dataclasses.dataclass(frozen=True)
class Untagged:
    """How to know a call before which the model has left out `<tool_call>`.

    Attributes:
        opening: Its first characters.
        name: A pattern from there on, whose group is the tool's name.
        needs_end_tag: An answer could look the same, so `</tool_call>` must follow.
    """

    opening: str
    name: re.Pattern[str]
    needs_end_tag: bool = False


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """One family's way to write what stands between `<tool_call>` and `</tool_call>`.

    Attributes:
        opening: The first characters of a call.
        in_template: Text that a chat template for this format holds.
        read: Reads a call, from its opening to no further than the next tool call tag.
    """

    opening: str
    in_template: str
    read: Callable[[PieceReader, CallWriter], Read[None]]
    untagged: Untagged | None = None
