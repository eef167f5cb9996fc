"""Finds out what a chat template can do, by having it render made-up conversations."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from dsa_jax.text import calls, sandbox
from dsa_jax.text.calls.format import CallWriter
from dsa_jax.text.json_text import parse_strictly
from dsa_jax.text.piece_reader import read_whole
from dsa_jax.text.tags import CALL_START

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"

_USER = {"role": "user", "content": "Hi"}


class TemplateProbes:
    """The answers for one template. Each is found when it is first needed, and then kept."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self._source, self._named_tokens = source, named_tokens

    @functools.cached_property
    def takes_system_anywhere(self) -> bool:
        """Whether it shows a second system message, and one in the middle of a conversation."""
        texts = "probe one", "probe two", "probe three"
        first, second, third = ({"role": "system", "content": text} for text in texts)
        prompt = self._render([first, second, _USER, _USER | {"role": "assistant"}, third, _USER])
        return all(text in prompt for text in texts)

    @functools.cached_property
    def has_readable_calls(self) -> bool:
        """Whether it writes a call so that it can be read back, or else teaches a known format."""
        if CALL_START not in self._source:
            return False
        name, arguments = "probed_tool", {"key": "value"}
        call = {"id": "123456789", "type": "function"}
        call_turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        call["function"] = {"name": name, "arguments": arguments}  # type: ignore[assignment]
        tool = {"name": "other", "description": "", "parameters": {"properties": {}}}
        prompt = self._render([_USER, call_turn], tools=[{"type": "function", "function": tool}])
        before, found, after = prompt.partition(name)
        if not found:
            return any(call_format.in_template in self._source for call_format in calls.FORMATS)
        names, parts = list[str](), list[str]()
        writer = CallWriter({}, names.append, parts.append)
        text = before.rpartition(CALL_START)[2] + name + after
        read_whole(text, lambda reader: calls.read_call(reader, writer))
        with contextlib.suppress(ValueError):
            return names == [name] and parse_strictly("".join(parts)) == arguments
        return False

    def nearest_effort(self, effort: str) -> str:
        """The one of `EFFORTS` nearest to `effort` that it accepts, and of two the higher."""
        place = EFFORTS.index(effort)
        accepted = reversed(self._efforts or [effort])
        return min(accepted, key=lambda other: abs(EFFORTS.index(other) - place))

    @functools.cached_property
    def _efforts(self) -> list[str]:
        if "reasoning_effort" not in self._source:
            return list(EFFORTS)
        return [x for x in EFFORTS if self._render([_USER], reasoning_effort=x)]

    def _render(self, messages: list[Any], **variables: Any) -> str:
        """The prompt, or "" if the template refuses."""
        variables |= {"add_generation_prompt": True, "enable_thinking": True, **self._named_tokens}
        try:
            return sandbox.render(self._source, messages, variables)
        except sandbox.TemplateError:
            return ""
