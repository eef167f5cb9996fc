"""Checks OpenAI-style messages, and puts them into the form that chat templates expect."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dsa_jax.errors import RefusalError
from dsa_jax.text.control_tokens import ControlTokens
from dsa_jax.text.json_text import nests_deeper_than, parse_object
from dsa_jax.text.tags import REPLY_TAGS

type Message = Mapping[str, Any]

MAX_NESTING = 100
SYSTEM_ROLES = "system", "developer"

_MAX_ARGUMENT_NESTING = MAX_NESTING - 5  # Arguments lie this far down in their message.


def template_message(
    index: int, message: Message, source: str, controls: ControlTokens
) -> dict[str, Any]:
    """A message in the form that the template `source` expects, with its strings escaped."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RefusalError(f"message {index} must be a dict with a 'role' and a 'content'")
    fields = {name: value for name, value in message.items() if value is not None}
    content, role = _content(index, fields), fields["role"]
    fields.pop("content", None)
    fields["role"] = _role(role, source)
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields["reasoning"])
    if "function_call" in fields and "function_call" not in source and not fields.get("tool_calls"):
        fields["tool_calls"] = [{"type": "function", "function": fields["function_call"]}]
    if calls := fields.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RefusalError(f"the tool_calls of message {index} must be a list")
        # A template that tests for text prints the model's own spelling, which is best.
        parses = "arguments" in source and not re.search(r"arguments\W+is (not )?string", source)
        fields["tool_calls"] = [_call(index, call, parses) for call in calls]
    # The model writes these tags itself, so its replies hold them, and templates look for them.
    allowed = REPLY_TAGS if role == "assistant" else ()
    return escaped(fields, controls) | {"content": controls.escape(content, allowed)}


def with_one_system_message(chat: Sequence[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """The messages by index, for a template that takes a system message only at the start.

    The leading ones are merged. Later ones become the user's, and stay in place: moving them to
    the top would lose the prefix cache on every turn.
    """
    count = next((i for i, x in enumerate(chat) if x["role"] not in SYSTEM_ROLES), len(chat))
    merged = chat[0] | {"content": "\n\n".join(message["content"] for message in chat[:count])}
    later = {
        index: message | {"role": "user"} if message["role"] in SYSTEM_ROLES else message
        for index, message in enumerate(chat[count:], count)
    }
    return {0: merged} | later if count else later


def escaped(value: Any, controls: ControlTokens, depth: int = 0) -> Any:
    """A copy made of JSON's types, with every key and string escaped. Others become their text."""
    if depth > MAX_NESTING:
        raise RefusalError(f"a message or template variable nests more than {MAX_NESTING} deep")
    value = _as_plain_type(value)
    if isinstance(value, Mapping):
        return {
            _escaped_scalar(key, controls): escaped(item, controls, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [escaped(item, controls, depth + 1) for item in value]
    return _escaped_scalar(value, controls)


def _role(role: str, source: str) -> str:
    """The template's own name for a role."""
    if role == "developer" and not re.search("[\"']developer[\"']", source):
        return "system"
    if role == "function" and not re.search(r"role\W+function", source):
        return "tool" if re.search("[\"']tool[\"']", source) else role
    return role


def _content(index: int, message: Message) -> str:
    """A message's content as one string. An assistant's refusal is part of it."""
    may_be_empty = message["role"] in ("assistant", "tool", "function") or message.get("tool_calls")
    content = message.get("content", "" if may_be_empty else None)
    if not isinstance(content, str | list):
        raise RefusalError(f"message {index} needs a 'content' that is text, or a list of parts")
    parts = [content] if isinstance(content, str) else list(map(_text_of_part, content))
    if message.get("audio") or not all(isinstance(part, str) for part in parts):
        raise RefusalError(
            f"message {index} may have only text parts: images, video, audio and files are not "
            "supported"
        )
    text = "\n".join(parts)
    return message["refusal"] if not text and isinstance(message.get("refusal"), str) else text


def _text_of_part(part: Any) -> Any:
    return part.get("text", part.get("refusal")) if isinstance(part, Mapping) else None


def _call(index: int, call: Any, parses_arguments: bool) -> dict[str, Any]:
    """A call of a function. With `parses_arguments`, JSON text in `arguments` becomes a dict."""
    call = _as_plain_type(call)
    if not isinstance(call, Mapping):
        raise RefusalError(f"each of the tool_calls of message {index} must be a dict")
    if isinstance(custom := call.get("custom"), Mapping):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input")}}
        return {"id": call.get("id"), "type": "function", "function": function}
    if isinstance(function := _as_plain_type(call.get("function")), Mapping):
        return {**call, "function": _call(index, function, parses_arguments)}
    if not parses_arguments:
        return dict(call)
    arguments = call.get("arguments")
    if isinstance(arguments, str):
        arguments = _parsed_arguments(arguments)
    if not isinstance(arguments, Mapping | None):
        raise RefusalError(
            f"'arguments' in the tool_calls of message {index} must be an object or its JSON, "
            f"not {arguments!r}"
        )
    return {**call, "arguments": arguments or {}}


def _parsed_arguments(text: str) -> dict[str, Any]:
    """Any text is taken, since a model wrote it, and refusing it would fail every later turn."""
    if text.strip() in ("", "null"):
        return {}
    value = parse_object(text)
    if value is None or nests_deeper_than(value, _MAX_ARGUMENT_NESTING):
        return {"arguments": text}
    return value


def _as_plain_type(value: Any) -> Any:
    """A dict for a pydantic model or a dataclass, and Python's own type for one of NumPy's."""
    if isinstance(value, type):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _escaped_scalar(value: Any, controls: ControlTokens) -> Any:
    if value is None or type(value) in (bool, int, float):
        return value
    return controls.escape(value if isinstance(value, str) else str(value))
