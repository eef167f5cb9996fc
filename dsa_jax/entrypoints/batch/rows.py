"""The rows of OpenAI's batch output: one JSON object for each line of the input."""

from typing import Any

import pydantic

from dsa_jax.entrypoints.batch.lines import Line
from dsa_jax.protocol.errors import shortened

BAD_REQUEST, SERVER_ERROR = 400, 500
_ERROR_CODES = {BAD_REQUEST: "invalid_request", SERVER_ERROR: "server_error"}

# `id` must come first: the journal knows a row that was cut short by its first bytes.
type Row = dict[str, Any]


def result_row(row_id: str, line: Line, response: pydantic.BaseModel) -> Row:
    return {
        "id": row_id,
        "custom_id": line.custom_id,
        "response": {"status_code": 200, "request_id": row_id, "body": response.model_dump()},
        "error": None,
    }


def error_row(row_id: str, line: Line, status: int, reason: str) -> Row:
    return {
        "id": row_id,
        "custom_id": line.custom_id,
        "response": {"status_code": status, "request_id": row_id, "body": None},
        "error": error(line, status, reason),
    }


def error(line: Line, status: int, reason: str) -> dict[str, str]:
    return {"code": _ERROR_CODES[status], "message": shortened(f"line {line.number}: {reason}")}


def is_refusal(row_error: Any) -> bool:
    """Whether a row's `error` says that its line was refused, and so never ran."""
    return isinstance(row_error, dict) and row_error.get("code") == _ERROR_CODES[BAD_REQUEST]
