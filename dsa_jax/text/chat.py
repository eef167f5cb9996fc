"""Turns OpenAI-style messages into the text of a prompt, with the checkpoint's chat template."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dsa_jax.common import checks
from dsa_jax.common.files import parse_json, read_text
from dsa_jax.errors import RefusalError
from dsa_jax.text import sandbox
from dsa_jax.text.control_tokens import ControlTokens, unguessable_digits
from dsa_jax.text.loading import named_tokens, read_chat_templates

type Message = Mapping[str, Any]

MAX_NESTING = 100
# The model writes these itself, so its earlier replies hold them, and templates look for them.
_ASSISTANT_TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
# Arguments of transformers' renderer, which a variable must not replace.
_RESERVED_KWARGS = "messages", "conversations", "chat_template", "return_assistant_tokens_mask"


class ChatTemplate:
    """A checkpoint's chat template, or the `given` one: a Jinja file, or a template's text.

    The checkpoint's is read on first use, so that a bad one spoils only chat.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], given: str | Path | None) -> None:
        self._folder, self._settings = folder, settings
        self._given = None if given is None else _given_source(given)
        self._name = f"the chat template of {folder}" if given is None else "chat_template"
        self._named_tokens = named_tokens(settings)

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        if self._given is not None:
            return {"default": self._given}
        return read_chat_templates(self._folder, self._settings)

    @property
    def sources(self) -> Mapping[str, str]:
        """The source of each template, by name. Most checkpoints have only "default"."""
        return self._sources

    @property
    def own_text(self) -> str:
        """All the text that the template has before it is given a conversation."""
        return "\n".join([*self._sources.values(), *self._named_tokens.values()])

    def mentions(self, text: str) -> bool:
        """Whether the template's source holds this text. False if there is none to read."""
        return any(text in source for source in self._readable_sources().values())

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the template's source."""
        sources = json.dumps(self._readable_sources(), sort_keys=True)
        return hashlib.sha256(sources.encode()).hexdigest()

    def _readable_sources(self) -> dict[str, str]:
        try:
            return self._sources
        except RefusalError:
            return {}  # Like none at all: every chat is refused, and plain prompts work.

    def render(
        self, messages: Sequence[Message], kwargs: Mapping[str, Any], controls: ControlTokens
    ) -> str:
        """The prompt, in which every string of `messages` and `kwargs` is escaped."""
        if not isinstance(messages, list | tuple) or not messages:
            raise RefusalError(f"a conversation must be a list of messages, not {messages!r}")
        variables = self._named_tokens | _variables(kwargs, controls)
        source = self._source(with_tools=variables.get("tools") is not None)
        chat = [_template_message(i, x, source, controls) for i, x in enumerate(messages)]
        try:
            prompt = sandbox.render(source, chat, variables)
        except sandbox.TemplateError as error:
            roles = ", ".join(dict.fromkeys(repr(message["role"]) for message in chat))
            reason = controls.unescape(f"{error} (the conversation's roles are {roles})")
            raise RefusalError(f"{self._name} failed: {reason}") from None
        if (dropped := _dropped_message(source, chat, variables)) is not None:
            raise RefusalError(
                f"{self._name} leaves out message {dropped}, which has "
                f"the role {messages[dropped]['role']!r}: use a role that it knows"
            )
        return prompt

    def _source(self, with_tools: bool) -> str:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise RefusalError(
                f"chat needs a chat template, and {self._folder} has none: give one as "
                "chat_template, or use generate with plain text"
            )
        return self._sources[name]


def _given_source(given: str | Path) -> str:
    if isinstance(given, str) and ("{{" in given or "{%" in given):
        return given
    with checks.naming("chat_template"):
        return read_text(Path(given).expanduser())


def _variables(kwargs: Mapping[str, Any], controls: ControlTokens) -> dict[str, Any]:
    """The user's template variables: checked, escaped, and with their defaults."""
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise RefusalError(f"chat_template_kwargs must be a dict of names, not {kwargs!r}")
    for name in _RESERVED_KWARGS:
        if name in kwargs:
            raise RefusalError(f"chat_template_kwargs cannot set {name!r}")
    variables = _escaped(kwargs, controls)
    for name in ("tools", "documents"):
        items = variables.get(name)
        is_valid = isinstance(items, list) and all(isinstance(item, dict) for item in items)
        if items is not None and not is_valid:
            raise RefusalError(f"{name} must be a list of dicts, not {kwargs[name]!r}")
    continues = variables.get("continue_final_message")
    if variables.setdefault("add_generation_prompt", not continues) and continues:
        raise RefusalError(
            "continue_final_message keeps the last turn open, and add_generation_prompt starts "
            "another: set only one"
        )
    return variables


def _template_message(
    index: int, message: Message, source: str, controls: ControlTokens
) -> dict[str, Any]:
    """A message in the form that the template `source` expects, with its strings escaped."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RefusalError(f"message {index} must be a dict with a 'role' and a 'content'")
    fields = {name: value for name, value in message.items() if value is not None}
    content = _content(index, fields)
    fields.pop("content", None)
    if fields["role"] == "developer" and not re.search("[\"']developer[\"']", source):
        fields["role"] = "system"
    if "reasoning" in fields:
        fields.setdefault("reasoning_content", fields["reasoning"])
    if calls := fields.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RefusalError(f"the tool_calls of message {index} must be a list")
        # A template that tests for text prints the model's own spelling, which is best.
        if "arguments" in source and not re.search(r"arguments\W+is (not )?string", source):
            fields["tool_calls"] = [_with_parsed_arguments(index, call) for call in calls]
    allowed = _ASSISTANT_TAGS if fields["role"] == "assistant" else ()
    return _escaped(fields, controls) | {"content": controls.escape(content, allowed)}


def _content(index: int, message: Message) -> str:
    """A message's content as one string."""
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RefusalError(
            f"message {index} needs a 'content' that is text, or a list of text parts: "
            "images, video and audio are not supported"
        )
    return content


def _with_parsed_arguments(index: int, call: Any) -> dict[str, Any]:
    """A tool call whose `arguments` are a dict. OpenAI's format has them as JSON text."""
    call = _as_plain_type(call)
    if not isinstance(call, Mapping):
        raise RefusalError(f"each of the tool_calls of message {index} must be a dict")
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _with_parsed_arguments(index, call["function"])}
    arguments = call.get("arguments", {})
    origin = f"'arguments' in the tool_calls of message {index}"
    if isinstance(arguments, str):
        arguments = parse_json(arguments, origin) if arguments.strip() else None
    if not isinstance(arguments, Mapping | None):
        raise RefusalError(f"{origin} must be a JSON object, not {arguments!r}")
    return {**call, "arguments": arguments or {}}


def _as_plain_type(value: Any) -> Any:
    """A dict for a pydantic model or a dataclass, and Python's own type for one of NumPy's."""
    if isinstance(value, type):
        return value
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _escaped(value: Any, controls: ControlTokens, depth: int = 0) -> Any:
    """A copy made of JSON's types, with every key and string escaped. Others become their text."""
    if depth > MAX_NESTING:
        raise RefusalError(f"a message or template variable nests more than {MAX_NESTING} deep")
    value = _as_plain_type(value)
    if isinstance(value, Mapping):
        return {
            _escaped_scalar(key, controls): _escaped(item, controls, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_escaped(item, controls, depth + 1) for item in value]
    return _escaped_scalar(value, controls)


def _escaped_scalar(value: Any, controls: ControlTokens) -> Any:
    if value is None or type(value) in (bool, int, float):
        return value
    return controls.escape(value if isinstance(value, str) else str(value))


def _dropped_message(
    source: str, chat: list[dict[str, Any]], variables: dict[str, Any]
) -> int | None:
    """The index of a message that the template leaves out, as most do with a role they don't know.

    It renders the conversation again with a label for each content, and looks for the labels.
    """
    # Every template knows the user, and some print a tool call in place of its message's content.
    checked = [
        index
        for index, message in enumerate(chat)
        if message["role"] != "user"
        and not (message["role"] == "assistant" and message.get("tool_calls"))
    ]
    if not checked:
        return None
    mark, labelled = unguessable_digits(), list(chat)
    for index in checked:
        labelled[index] = chat[index] | {"content": f"{mark}{index}."}
    try:
        # Continuing a turn cuts the prompt short, possibly before a label.
        prompt = sandbox.render(source, labelled, variables | {"continue_final_message": False})
    except sandbox.TemplateError:
        return None  # It took the real contents and rejects the labels, so it does read them.
    shown = set(re.findall(rf"{mark}([0-9]+)\.", prompt))
    return next((index for index in checked if str(index) not in shown), None)
