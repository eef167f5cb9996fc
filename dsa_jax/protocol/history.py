"""Reads the history of an agent's API, which lists a turn's parts, into a chat's messages."""

from collections.abc import Mapping
from typing import Any, Self

import pydantic

from dsa_jax.common import checks


class Lenient(pydantic.BaseModel, strict=True, extra="ignore"):
    """A part of a body. Agents add fields with every release, so unknown ones are passed over."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def of(cls, body: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(body)
        except pydantic.ValidationError as errors:
            raise checks.refusal_of(errors) from None


def text_as_list(kind: str, field: str = "text") -> pydantic.BeforeValidator:
    """Lets a string stand for a list of one object of this type, with the string in `field`."""
    return pydantic.BeforeValidator(
        lambda given: [{"type": kind, field: given}] if isinstance(given, str) else given
    )


class History:
    """Messages in the making. What an assistant says and does without a break is one message."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []

    def add_text(self, role: str, texts: list[str]) -> None:
        if role == "assistant":
            self._turn()["content"] += _parts(texts)
        else:
            self.messages.append({"role": role, "content": _parts(texts)})

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn()
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def add_call(self, call_id: str, kind: str, **call: Any) -> None:
        """`kind` is "function", with a name and arguments, or "custom", with a name and input."""
        self._turn().setdefault("tool_calls", []).append({"id": call_id, "type": kind, kind: call})

    def add_result(self, call_id: str, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _turn(self) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": []})
        return self.messages[-1]


def _parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts if text]
