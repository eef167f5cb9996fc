"""How one request is sampled, and when it stops."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from dsa_jax.common import checks
from dsa_jax.errors import RefusalError

MAX_LOGPROBS = 20
MAX_COMPLETIONS = 16384


@checks.strict_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Logits pass through the penalties, temperature, `min_p`, `top_k` and `top_p`, in that order.

    Attributes:
        n: Completions of the prompt, at most 16,384.
        temperature: 0 is greedy.
        top_p: Keeps the fewest likeliest tokens whose probabilities reach this.
        top_k: Keeps this many tokens. 0 and -1 keep all.
        min_p: Drops tokens less likely than this share of the likeliest.
        presence_penalty: Subtracted from the logit of each token already generated.
        frequency_penalty: Subtracted once for each time that it was generated.
        repetition_penalty: Divides positive logits, and multiplies negative ones, of the tokens in
            the prompt and the output.
        seed: Makes sampling repeatable. -1 means none, as in vLLM.
        max_tokens: None generates up to `max_model_len`.
        stop: Strings that end the output, and are left out of its text.
        stop_token_ids: Tokens that do so. They stay in `token_ids`.
        ignore_eos: Generates past the model's end-of-sequence tokens.
        logprobs: Reports each generated token's logprob, and this many of the likeliest.
        prompt_logprobs: The same for the prompt.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        checks.integer("n", self.n, 1, MAX_COMPLETIONS)
        checks.number("temperature", self.temperature, 0, 1e6)
        checks.number("top_p", self.top_p, 0, 1, above=True)
        checks.integer("top_k", self.top_k, -1)
        checks.number("min_p", self.min_p, 0, 1)
        checks.number("presence_penalty", self.presence_penalty, -2, 2)
        checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        checks.number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        checks.flag("ignore_eos", self.ignore_eos)
        if self.seed is not None and checks.integer("seed", self.seed, -(2**63), 2**64 - 1) == -1:
            object.__setattr__(self, "seed", None)
        if self.max_tokens is not None:
            checks.integer("max_tokens", self.max_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 0, MAX_LOGPROBS)
        stop = _items("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        if not all(isinstance(text, str) and text for text in stop):
            raise RefusalError(f"stop must hold strings that are not empty, not {self.stop!r}")
        ids = _items("stop_token_ids", self.stop_token_ids)
        ids = tuple(checks.integer("each of stop_token_ids", i, 0) for i in ids)
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", ids)


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | set | frozenset | range | None):
        raise RefusalError(f"{name} must be a list, not {value!r}")
    return tuple(value or ())
