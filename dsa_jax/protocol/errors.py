"""OpenAI's error body."""

from typing import Any

_LONGEST_MESSAGE = 500


def shortened(message: str) -> str:
    """A message of a readable length. It can quote a value of millions of characters."""
    return message if len(message) < _LONGEST_MESSAGE else f"{message[:300]} ... {message[-150:]}"


def error_body(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": shortened(message), "type": kind, "param": param, "code": code}}
