"""One completion of one prompt, from the queue to its last token."""

import copy
import secrets
from collections.abc import Collection

from dsa_jax.engine.text import Text
from dsa_jax.models.tokenizer import Tokenizer
from dsa_jax.outputs import CompletionOutput, FinishReason, Logprobs
from dsa_jax.sampling_params import SamplingParams


class Sequence:
    """Always `cached_len <= length <= max_len`."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        index: int,
        max_len: int,
        eos_ids: Collection[int],
        tokenizer: Tokenizer | None,
    ) -> None:
        self.params, self.index, self.max_len = params, index, max_len
        self.token_ids, self.prompt_len = list(prompt), len(prompt)
        self.seed = secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64
        self.text = Text(tokenizer.decode if tokenizer else lambda _: "", prompt, params.stop or ())
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs | None] = [None]
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self.reused_len: int | None = None  # From the prefix cache, when first admitted.
        self.page_keys: list[bytes] = []
        self.in_flight = 0  # Steps that will emit for it, and that the host has not read.
        self.accepted: list[int] = []  # Proposals, in each round.
        self.replica = 0
        self._eos_ids = () if params.ignore_eos else eos_ids
        self.leave_device()

    def __deepcopy__(self, memo: dict[int, object]) -> "Sequence":
        """A twin to try scheduling on, as if the steps on their way had been read."""
        twin = copy.copy(self)
        twin.token_ids, twin.in_flight = self.token_ids + [0] * self.in_flight, 0
        twin.pages, twin.page_keys = list(self.pages), list(self.page_keys)
        return twin

    def leave_device(self) -> None:
        self.seat = -1  # Its row in the device's per-sequence arrays.
        self.pages: list[int] = []
        self.cached_len = 0  # Positions whose keys are written, or will be by a step on its way.
        self.published_pages = 0
        self.decoding = False

    @property
    def length(self) -> int:
        """The tokens that it is sure to have once every step on its way is read."""
        return len(self.token_ids) + self.in_flight

    @property
    def owes_prompt_logprobs(self) -> bool:
        wanted = self.params.prompt_logprobs is not None and self.index == 0
        return wanted and len(self.prompt_logprobs) < self.prompt_len

    @property
    def penalised(self) -> bool:
        p = self.params
        return bool(p.presence_penalty or p.frequency_penalty or p.repetition_penalty != 1)

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        self.token_ids.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        stop_token = token in (self.params.stop_token_ids or ())
        if stop_token or token in self._eos_ids:
            self.text.update(self.token_ids[:-1], final=True)
            self.finish_reason, self.stop_reason = "stop", token if stop_token else None
        elif len(self.token_ids) >= self.max_len:
            self.text.update(self.token_ids, final=True)
            self.finish_reason = "length"
        elif self.params.stop:
            self.text.update(self.token_ids)
        if self.text.stop_found is not None:
            self.finish_reason, self.stop_reason = "stop", self.text.stop_found

    def fail(self, error: str) -> None:
        self.text.update(self.token_ids, final=True)
        self.finish_reason, self.error = "error", error

    def output(self) -> CompletionOutput:
        assert self.finish_reason is not None
        return CompletionOutput(
            index=self.index,
            text=self.text.value,
            token_ids=self.token_ids[self.prompt_len :],
            logprobs=None if self.params.logprobs is None else self.logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            error=self.error,
        )
