"""Works out on the host which tokens each row may draw, and applies that on the device."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from dsa_jax.sampling import bitmask
from dsa_jax.sampling.bitmask import Bitmask
from dsa_jax.sampling.grammar import matcher_error
from dsa_jax.sampling.rules import Rules
from dsa_jax.sampling_params import MAX_BIASED_TOKENS

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_ALL_ALLOWED = -1  # Every bit of a word.
_NO_TOKEN_LEFT = (
    "no token can be drawn: allowed_token_ids, bad_words, min_tokens and structured_outputs "
    "together mask them all"
)


class RuleState:
    """Where one sequence stands under its request's rules."""

    def __init__(self, rules: Rules, output: Iterable[int] = ()) -> None:
        self.rules, self._output = rules, list(output)
        self._matcher: LLMatcher | None = None
        self._dead_end: tuple[int, str] | None = None  # At which length of the output, and why.

    @property
    def reads_output(self) -> bool:
        """Whether the next masks depend on the tokens before them."""
        rules = self.rules
        holds_stops = len(self._output) < rules.min_tokens
        return rules.grammar is not None or bool(rules.bad_endings) or holds_stops

    @property
    def matcher(self) -> "LLMatcher | None":
        """The grammar's matcher after the output. A sequence that is still waiting needs none."""
        if self._matcher is None and self.rules.grammar is not None:
            self._matcher = next(self.rules.grammar)
            if self._output:
                self._matcher.consume_tokens(self._output)
        return self._matcher

    @property
    def match_has_ended(self) -> bool:
        """The output matches the grammar, and cannot grow."""
        matcher = self.matcher
        return matcher is not None and matcher.is_stopped() and not matcher.is_error()

    @property
    def dead_end(self) -> str | None:
        """Why the next token must be dropped, if its mask allowed none."""
        length, reason = self._dead_end or (None, None)
        return reason if length == len(self._output) else None

    def append(self, token: int) -> None:
        self._output.append(token)
        if self._matcher is not None:
            self._matcher.consume_token(token)

    def take_back(self, count: int) -> None:
        """Undoes the last `count` appends."""
        del self._output[len(self._output) - count :]
        # Some grammars cannot roll back. Their matcher is then built again from the output.
        if count and self._matcher is not None and not self._matcher.rollback(count):
            self._matcher = None

    def narrow(self, mask: Bitmask) -> bool:
        """Applies the other rules to the grammar's mask. False if that leaves no token.

        The mask then allows every token, as the device must draw one, and `dead_end` is set.
        """
        rules, matcher, output = self.rules, self._matcher, self._output
        if matcher is not None and matcher.is_error():
            return self._give_up(mask, f"structured_outputs failed: {matcher_error(matcher)}")
        match_ends = [token for token in rules.match_ends if bitmask.contains(mask, token)]
        if not (rules.masks_tokens or (match_ends and rules.prolongs_match)):
            self._dead_end = None
            return True
        mask &= rules.allowed
        for length, endings in rules.bad_endings.items():
            bitmask.discard(mask, endings.get(tuple(output[-length:]), ()))
        if len(output) < rules.min_tokens:
            bitmask.discard(mask, rules.stop_ids)
        if rules.prolongs_match:
            bitmask.discard(mask, match_ends)
        if mask.any():
            self._dead_end = None
            return True
        if match_ends:  # A match that cannot grow ends, whatever the other rules say.
            mask[:], self._dead_end = bitmask.from_ids(match_ends, 32 * len(mask)), None
            return True
        return self._give_up(mask, _NO_TOKEN_LEFT)

    def _give_up(self, mask: Bitmask, reason: str) -> bool:
        mask[:], self._dead_end = _ALL_ALLOWED, (len(self._output), reason)
        return False


class Biases(NamedTuple):
    """The `logit_bias` of B sequences."""

    ids: Int[Array | np.ndarray, "B K"]  # Padding is out of range.
    values: Float[Array | np.ndarray, "B K"]

    @staticmethod
    def build(states: Mapping[int, RuleState], size: int, vocab_size: int) -> "Biases":
        ids = np.full((size, MAX_BIASED_TOKENS), vocab_size, np.int32)
        values = np.zeros(ids.shape, np.float32)
        for i, state in states.items():
            count = len(state.rules.bias_ids)
            ids[i, :count], values[i, :count] = state.rules.bias_ids, state.rules.biases
        return Biases(ids, values)


class Masks(NamedTuple):
    """The rules of a step's B sequences, of T rows each, as the sampler takes them."""

    allowed: Int[Array | np.ndarray, "B T words"]
    biases: Biases | None  # None if no sequence has any.

    @staticmethod
    def build(
        states: Mapping[int, RuleState],
        proposals: Mapping[int, Sequence[int]],
        size: int,
        rows: int,
        vocab_size: int,
    ) -> "Masks":
        """The masks of the sequences at these indices. The others may draw any token.

        In a draft's round, `proposals` must have the tokens of each state that `reads_output`.
        """
        allowed = np.full((size, rows, bitmask.words_for(vocab_size)), _ALL_ALLOWED, np.int32)
        following = {}
        for i, state in states.items():
            if state.reads_output:
                following[i] = state
            else:
                allowed[i] = state.rules.allowed
        _follow_proposals(following, proposals, allowed)
        is_biased = any(len(state.rules.bias_ids) for state in states.values())
        return Masks(allowed, Biases.build(states, size, vocab_size) if is_biased else None)

    def apply(self, logits: Float[Array, "B T V"]) -> Float[Array, "B T V"]:
        """Adds the biases, and gives the masked tokens a logit of minus infinity."""
        sequences, _, vocab_size = logits.shape
        if self.biases is not None:
            at = jnp.arange(sequences)[:, None], self.biases.ids
            biases = jnp.zeros((sequences, vocab_size)).at[at].set(self.biases.values, mode="drop")
            logits += biases[:, None]
        return jnp.where(bitmask.unpack(jnp.asarray(self.allowed), vocab_size), logits, -jnp.inf)


def _follow_proposals(
    states: Mapping[int, RuleState],
    proposals: Mapping[int, Sequence[int]],
    allowed: Int[np.ndarray, "B T words"],
) -> None:
    """Writes each row's mask as if the proposals before it had been generated.

    A proposal that its row masks cannot be accepted, so the rows after it need no mask.
    """
    _, rows, words = allowed.shape
    going, taken = dict(states), dict.fromkeys(states, 0)
    for row in range(rows):
        matchers = [(x.matcher, i * rows + row) for i, x in going.items() if x.matcher is not None]
        if matchers:
            from llguidance.numpy import fill_next_token_bitmask_par

            fill_next_token_bitmask_par(_thread_pool(), matchers, allowed.reshape(-1, words))
        for i, state in list(going.items()):
            mask = allowed[i, row]
            if state.narrow(mask) and row + 1 < rows and _is_in(mask, proposals[i][row]):
                state.append(proposals[i][row])
                taken[i] += 1
                if not state.match_has_ended:
                    continue
            del going[i]
    for i, count in taken.items():
        states[i].take_back(count)


def _is_in(mask: Bitmask, proposal: int) -> bool:
    """A draft whose logits are not finite proposes a negative id."""
    return proposal >= 0 and bitmask.contains(mask, proposal)


@functools.cache
def _thread_pool() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()
