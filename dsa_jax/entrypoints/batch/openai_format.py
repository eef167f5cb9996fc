"""OpenAI's batch format: a line into sequences, and finished sequences into a row."""

import dataclasses
import itertools
import math
import time
from typing import Any, NamedTuple

from dsa_jax.common import checks
from dsa_jax.engine.processor import Processor
from dsa_jax.engine.request import Request
from dsa_jax.engine.sequence import Sequence
from dsa_jax.errors import RefusalError
from dsa_jax.outputs import Logprob
from dsa_jax.sampling_params import SamplingParams

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MAX_CHOICES = 128
SAMPLING_FIELDS = [f.name for f in dataclasses.fields(SamplingParams) if "logprobs" not in f.name]
_LABELS = "model", "user", "metadata"  # They change no result.
# Features that are not implemented, with the value that asks for none.
_NEUTRAL = {
    "stream": False,
    "store": False,
    "echo": False,
    "best_of": 1,
    "logit_bias": {},
    "tools": [],
    "response_format": {"type": "text"},
}


class Defaults(NamedTuple):
    sampling: dict[str, Any]
    chat_template_kwargs: dict[str, Any]


class Job(NamedTuple):
    line: int
    custom_id: str
    chat: bool
    requests: list[Request]

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for request in self.requests for sequence in request.sequences]


def custom_id(line: dict[str, Any], number: int) -> str:
    given = line.get("custom_id", None if "body" in line else f"line-{number}")
    if not isinstance(given, str | int) or isinstance(given, bool) or given == "":
        raise RefusalError(f"custom_id must be a string, not {given!r}")
    return str(given)


def build_job(
    line: dict[str, Any], number: int, processor: Processor, defaults: Defaults, seed: int
) -> Job:
    """`seed` serves where neither the line nor the defaults have one."""
    body, chat = _body(line)
    own = (
        ("messages", "max_completion_tokens", "top_logprobs", "chat_template_kwargs")
        if chat
        else ("prompt",)
    )
    checks.known_names("field", body, [*own, "logprobs", *SAMPLING_FIELDS, *_LABELS, *_NEUTRAL])
    for name, neutral in _NEUTRAL.items():
        if body.get(name, neutral) != neutral:
            raise RefusalError(f"{name} is not supported")
    if own[0] not in body:
        raise RefusalError(f"it has no {own[0]!r}")
    settings = {"seed": seed, **({"max_tokens": None} if chat else {}), **defaults.sampling}
    settings |= {name: body[name] for name in SAMPLING_FIELDS if name in body}
    if not chat:
        settings["logprobs"], given = body.get("logprobs"), body["prompt"]
        many = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if many else [given]
    else:
        if checks.flag("logprobs", body.get("logprobs", False)):
            settings["logprobs"] = body.get("top_logprobs", 0)
        elif body.get("top_logprobs"):
            raise RefusalError("top_logprobs needs logprobs to be true")
        settings["max_tokens"] = body.get("max_completion_tokens", settings["max_tokens"])
        if not isinstance(variables := body.get("chat_template_kwargs", {}), dict):
            raise RefusalError("chat_template_kwargs must be an object")
        prompts = [
            processor.encode_chat(body["messages"], defaults.chat_template_kwargs | variables)
        ]
    params = SamplingParams(**settings)
    checks.integer("n times the number of prompts", params.n * len(prompts), 1, MAX_CHOICES)
    requests = [processor.make_request(prompt, params) for prompt in prompts]
    return Job(number, custom_id(line, number), chat, requests)


def _body(line: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The body, and whether it is a chat."""
    if "body" not in line and "url" not in line:
        body = _tidy({name: x for name, x in line.items() if name != "custom_id"})
        return body, "messages" in body
    checks.known_names("field", line, ("custom_id", "method", "url", "body"))
    checks.known_names("method", [line.get("method", "POST")], ["POST"])
    if line.get("url") not in (_CHAT, _COMPLETIONS):
        raise RefusalError(f"url must be {_CHAT} or {_COMPLETIONS}, not {line.get('url')!r}")
    if not isinstance(line.get("body"), dict):
        raise RefusalError("body must be an object")
    return _tidy(line["body"]), line["url"] == _CHAT


def _tidy(body: dict[str, Any]) -> dict[str, Any]:
    """A data frame writes null for a gap in a column, and then 12.0 for that column's 12."""
    whole = {n: int(x) for n, x in body.items() if isinstance(x, float) and x.is_integer()}
    return {name: x for name, x in body.items() if x is not None} | whole


def error_row(row_id: str, custom_id: str | None, status: int, message: str) -> dict[str, Any]:
    # A message can quote a value, and a value can be millions of characters.
    message = message if len(message) < 500 else f"{message[:300]} ... {message[-150:]}"
    return {
        "id": row_id,
        "custom_id": custom_id,
        "response": {"status_code": status, "request_id": row_id, "body": None},
        "error": {
            "code": "invalid_request" if status == 400 else "server_error",
            "message": message,
        },
    }


def result_row(row_id: str, job: Job, model: str) -> dict[str, Any]:
    if errors := [s.error for s in job.sequences if s.error]:
        return error_row(row_id, job.custom_id, 500, f"line {job.line}: {errors[0]}")
    prompt = sum(s.prompt_len for s in job.sequences if s.index == 0)
    completion = sum(len(s.token_ids) - s.prompt_len for s in job.sequences)
    body = {
        "id": f"{'chatcmpl' if job.chat else 'cmpl'}-{row_id}",
        "object": "chat.completion" if job.chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice(i, s, job.chat) for i, s in enumerate(job.sequences)],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        },
    }
    response = {"status_code": 200, "request_id": row_id, "body": body}
    return {"id": row_id, "custom_id": job.custom_id, "response": response, "error": None}


def _choice(index: int, sequence: Sequence, chat: bool) -> dict[str, Any]:
    output, logprobs = sequence.output(), None
    if output.logprobs is not None:
        chosen = [row[token] for token, row in zip(output.token_ids, output.logprobs, strict=True)]
        ranked = (sorted(row.values(), key=lambda x: x.rank) for row in output.logprobs)
        likeliest = [row[: sequence.params.logprobs] for row in ranked]
        logprobs = (_chat_logprobs if chat else _completion_logprobs)(chosen, likeliest)
    text = (
        {"message": {"role": "assistant", "content": output.text}}
        if chat
        else {"text": output.text}
    )
    return {"index": index, **text, "logprobs": logprobs, "finish_reason": output.finish_reason}


def _finite(entry: Logprob) -> float:
    """JSON has no infinity. This is OpenAI's stand-in."""
    return entry.logprob if math.isfinite(entry.logprob) else -9999.0


def _chat_logprobs(chosen: list[Logprob], likeliest: list[list[Logprob]]) -> dict[str, Any]:
    def spell(entry: Logprob) -> dict[str, Any]:
        token = entry.decoded_token or ""
        whole = "\ufffd" not in token
        return {
            "token": token,
            "logprob": _finite(entry),
            "bytes": list(token.encode()) if whole else None,
        }

    rows = zip(chosen, likeliest, strict=True)
    return {"content": [spell(x) | {"top_logprobs": list(map(spell, top))} for x, top in rows]}


def _completion_logprobs(chosen: list[Logprob], likeliest: list[list[Logprob]]) -> dict[str, Any]:
    tokens, rows = [x.decoded_token or "" for x in chosen], zip(chosen, likeliest, strict=True)
    return {
        "tokens": tokens,
        "token_logprobs": list(map(_finite, chosen)),
        "top_logprobs": [{e.decoded_token or "": _finite(e) for e in (*top, x)} for x, top in rows],
        "text_offset": list(itertools.accumulate(map(len, tokens[:-1]), initial=0)),
    }
