"""A checkpoint's chat template, which is untrusted and runs in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

from dsa_jax.common.files import read_json, read_text
from dsa_jax.errors import RefusalError

type Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._settings = read_json(folder / "tokenizer_config.json", optional=True)

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        file = self._folder / "chat_template.jinja"
        source = read_text(file) if file.exists() else self._settings.get("chat_template")
        if isinstance(source, list):
            source = next((x["template"] for x in source if x["name"] == "default"), None)
        if not isinstance(source, str):
            raise RefusalError("the checkpoint has none, so use generate with plain text")
        # These settings and helpers are what templates on the hub are written against.
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        sandbox.globals["raise_exception"] = _refuse
        sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        return sandbox.from_string(source)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise RefusalError(f"a conversation must be a list of messages, not {messages!r}")
        plain = [_plain_message(i, message) for i, message in enumerate(messages)]
        tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self._settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        try:
            context = {"add_generation_prompt": True, **tokens, **variables, "messages": plain}
            return self._template.render(context)
        except Exception as error:  # A template can provoke any.
            raise RefusalError(f"the chat template of {self._folder} failed: {error}") from None


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _plain_message(index: int, message: Message) -> Message:
    """The message with its content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RefusalError(f"message {index} must be a dict with a 'role' and a 'content'")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RefusalError(
            f"message {index} needs a 'content' that is text, or a list of text parts: "
            "images, video and audio are not supported"
        )
    return {**message, "content": content}
