"""What a front end hands to the engine, and reads its results from."""

import dataclasses
import itertools

from dsa_jax.engine.sequence import Sequence
from dsa_jax.outputs import RequestMetrics, RequestOutput
from dsa_jax.sampling_params import SamplingParams

_NUMBERS = itertools.count()  # One count for the process, so that engines share no id.


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and a sequence for each of its `n` completions. `Processor` makes it."""

    prompt: str | None  # None unless it was given as text.
    prompt_token_ids: list[int]
    params: SamplingParams
    sequences: list[Sequence]
    request_id: str = dataclasses.field(default_factory=lambda: str(next(_NUMBERS)))

    @property
    def finished(self) -> bool:
        return all(sequence.finished for sequence in self.sequences)

    @property
    def error(self) -> str | None:
        """Why one of its sequences failed, if any did."""
        return next((sequence.error for sequence in self.sequences if sequence.error), None)

    def output(self) -> RequestOutput:
        """The results so far. Until it has finished, no other thread may step the engine."""
        first = self.sequences[0]
        return RequestOutput(
            prompt=self.prompt,
            prompt_token_ids=self.prompt_token_ids,
            prompt_logprobs=None if self.params.prompt_logprobs is None else first.prompt_logprobs,
            outputs=[sequence.output() for sequence in self.sequences],
            num_cached_tokens=first.num_cached_tokens or 0,
            metrics=RequestMetrics([count for s in self.sequences for count in s.accepted]),
            request_id=self.request_id,
            finished=self.finished,
        )
