"""Tool calls as models write them, with a file for each family's format.

A format is known by how its calls open, so a reply may use any, whatever its template teaches.
"""

from dsa_jax.text.calls import glm, qwen3, qwen3_5
from dsa_jax.text.calls.format import CallFormat, CallWriter
from dsa_jax.text.piece_reader import PieceReader, Read

# The first whose opening comes next is read. GLM's calls open with a bare name, so it is last.
FORMATS: tuple[CallFormat, ...] = (qwen3.FORMAT, qwen3_5.FORMAT, glm.FORMAT)


def read_call(reader: PieceReader, call: CallWriter) -> Read[None]:
    """Reads what follows `<tool_call>`. A call whose name cannot be read is never started."""
    yield from reader.space()
    for call_format in FORMATS:
        if (yield from reader.is_at(call_format.opening)):
            yield from call_format.read(reader, call)
            return
