"""The APIs that the server and batch runs speak, by path."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from dsa_jax.protocol import chat, completions, errors
from dsa_jax.protocol.reply import Reply
from dsa_jax.protocol.requests import OpenAIRequest


@dataclasses.dataclass(frozen=True)
class Dialect:
    """One API. Errors and framing are OpenAI's, unless it gives its own.

    Attributes:
        parse: Reads a body's JSON.
        reply: Renders the engine's results for that request, whole or in chunks.
        error_body: Renders a failure.
        frame: Makes a server-sent event of the JSON of a chunk or a failure.
        end_of_stream: Follows the last event.
    """

    parse: Callable[[Mapping[str, Any]], OpenAIRequest]
    reply: type[Reply[Any]]
    error_body: Callable[[errors.Failure], dict[str, Any]] = errors.openai_error_body
    frame: Callable[[str], str] = "data: {}\n\n".format
    end_of_stream: str = "data: [DONE]\n\n"


DIALECTS = {
    "/v1/chat/completions": Dialect(chat.ChatRequest.from_body, chat.ChatReply),
    "/v1/completions": Dialect(
        completions.CompletionRequest.from_body, completions.CompletionReply
    ),
}
