"""What `LLM.generate` and `LLM.chat` return."""

import dataclasses
from typing import Literal

type FinishReason = Literal["stop", "length", "error", "abort"]


@dataclasses.dataclass(frozen=True)
class Logprob:
    """A token's log probability before penalties and temperature. The likeliest has rank 1."""

    logprob: float
    rank: int
    decoded_token: str | None


type Logprobs = dict[int, Logprob]


@dataclasses.dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None  # None while it grows, in a result of `AsyncLLM`.
    stop_reason: int | str | None  # The stop token or string that was met. None for EOS.
    error: str | None = None  # What went wrong, if `finish_reason` is "error".
    cumulative_logprob: float | None = None  # The sum over `token_ids`. None without `logprobs`.


@dataclasses.dataclass
class RequestMetrics:
    """How a result was computed.

    Attributes:
        accepted: With a draft, how many proposals each round accepted, one completion after
            another.
        sparse_rows: How many of its rows attended to selected keys: those at the position
            `max(dense_below, top_k)` or later, less any that the fast method keeps dense. Each
            prompt token is a row, once for all `n` completions. So is each generated token except
            a completion's last, which the model never reads. It describes the result and not the
            work, so rows from the prefix cache count, rows that were computed again count once,
            and a draft's rejected rows do not count. It is 0 before the first token, and if no
            layer is sparse.
    """

    accepted: list[int] = dataclasses.field(default_factory=list)
    sparse_rows: int = 0


@dataclasses.dataclass
class RequestOutput:
    prompt: str | None  # None unless it was given as text.
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # The first token has none.
    outputs: list[CompletionOutput]
    num_cached_tokens: int  # Prompt tokens that came from the prefix cache.
    metrics: RequestMetrics = dataclasses.field(default_factory=RequestMetrics)
    request_id: str = dataclasses.field(default="", compare=False)
    finished: bool = True  # Whether every completion has.
