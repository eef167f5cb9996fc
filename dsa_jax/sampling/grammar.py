"""Compiles a request's `StructuredOutputsParams` into a matcher of llguidance."""

import functools
import itertools
import json
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from dsa_jax.errors import RefusalError
from dsa_jax.sampling_params import StructuredOutputsParams
from dsa_jax.text.reasoning_parser import THINK_END, THINK_START, last_think_tag
from dsa_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Where a completion stands when it starts: it may open `<think>`, or its prompt has done so.
type Reasoning = Literal["may open", "is open"] | None

# Without a bound, a model that likes white space would never close its JSON.
_JSON_WHITESPACE = r"[ \n\t]{1,8}"
# llguidance allows a whole slice of the vocabulary at once where a string has room for all of it.
# With its default of 10 and 30, masks under a `maxLength` take 40% longer.
_SLICE_LENGTHS = (6, 10, 15, 20, 30, "")
_SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in _SLICE_LENGTHS)]
_CACHED_GRAMMARS = 64
_MATCHERS_PER_GRAMMAR = 32  # llguidance builds masks on up to this many threads.
_LONGEST_ERROR = 500  # llguidance quotes the grammar.


class _Matchers:
    """Matchers for one grammar that were each built anew, and that requests get in turn.

    All copies of a matcher share its lexer and wait for its lock, so one matcher would leave the
    masks of a whole batch to a single thread.
    """

    def __init__(self, first: "LLMatcher", build: Callable[[], "LLMatcher"]) -> None:
        self._matcher = functools.cache(lambda turn: build() if turn else first)
        self._turns = itertools.cycle(range(_MATCHERS_PER_GRAMMAR))

    def take(self, count: int) -> list["LLMatcher"]:
        return [self._matcher(next(self._turns)) for _ in range(min(count, _MATCHERS_PER_GRAMMAR))]


class GrammarCompiler:
    """Compiles grammars for one model, and keeps the most recent. Threads may share it.

    Attributes:
        eos_ids: The tokens that can end a match.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        known = min(vocab_size, tokenizer.backend.get_vocab_size())
        self.eos_ids = sorted(token for token in eos_ids if token < known)
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)
        self._lock = threading.Lock()
        self._token_trie: LLTokenizer | None = None

    def compile(
        self, params: StructuredOutputsParams, prompt_ids: Sequence[int], reasons: bool, n: int = 1
    ) -> Iterator["LLMatcher"]:
        """Endless new matchers at the start of an output, for a request with `n` completions.

        With `reasons`, the form applies to what follows the model's reasoning.
        """
        matchers = self._compile(params, self._reasoning_after(prompt_ids) if reasons else None)
        return map(operator.methodcaller("deep_copy"), itertools.cycle(matchers.take(n)))

    def _reasoning_after(self, prompt_ids: Sequence[int]) -> Reasoning:
        if (tag := last_think_tag(self._tokenizer, prompt_ids)) == THINK_END:
            return None
        return "is open" if tag == THINK_START else "may open"

    def _compile_anew(self, params: StructuredOutputsParams, reasoning: Reasoning) -> _Matchers:
        from llguidance import LLMatcher, LLParserLimits

        trie = self._build_token_trie()
        try:
            grammar = _grammar_of(params)
        except ValueError as error:
            raise _cannot_enforce(str(error)) from None
        # A warning is about a part of a schema that would be ignored.
        _, problems = LLMatcher.validate_grammar_with_warnings(grammar, trie)
        if problems:
            raise _cannot_enforce(problems[0])
        limits = LLParserLimits(verbose_errors=False)
        build = functools.partial(LLMatcher, trie, log_level=0, limits=limits)
        matcher = build(grammar)
        matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
        if reasoning is not None and not matcher.is_error():
            grammar = _after_prefix(self._reasoning_rules(reasoning), grammar)
            matcher = build(grammar)
        if matcher.is_error():
            raise _cannot_enforce(matcher_error(matcher))
        return _Matchers(matcher, functools.partial(build, grammar))

    def _build_token_trie(self) -> "LLTokenizer":
        """llguidance's index of the vocabulary. It takes a second, so it is built on first use."""
        from llguidance import LLTokenizer

        if not self.eos_ids:
            raise _cannot_enforce("the tokenizer has none of the model's end-of-sequence tokens")
        with self._lock:
            if self._token_trie is None:
                source = self._tokenizer.backend.to_str()
                try:
                    self._token_trie = LLTokenizer(source, self._vocab_size, self.eos_ids, _SLICES)
                except ValueError as error:
                    raise _cannot_enforce(f"llguidance cannot use the tokenizer: {error}") from None
            return self._token_trie

    def _reasoning_rules(self, reasoning: Reasoning) -> str:
        """Lark rules for `prefix`: the reasoning, its closing tag and up to two newlines."""
        added = self._tokenizer.backend.get_added_tokens_decoder()
        # To llguidance, an added token is never text, and is named by its id.
        tags = {token.content: f"<[{token_id}]>" for token_id, token in added.items()}
        if THINK_END in tags:
            thought = f"thought: /(?s:.*)/ {tags[THINK_END]}"
        else:
            thought = r"thought[lazy]: /(?s:.*)<\/think>/"
        prefix = r"thought /\n{1,2}/?"
        if reasoning == "may open":
            prefix = f"({tags.get(THINK_START, json.dumps(THINK_START))} {prefix})?"
        return f"prefix: {prefix}\n{thought}"


def matcher_error(matcher: "LLMatcher") -> str:
    """Why a matcher has failed, in words for a user."""
    error = matcher.get_error().removesuffix("<non-verbose/>").strip()
    return "no token can continue the match" if error == "NoExtensionBias" else error


def _grammar_of(params: StructuredOutputsParams) -> str:
    """The grammar in llguidance's terms: Lark, or its own JSON."""
    from llguidance import LLMatcher, grammar_from

    if params.regex is not None:
        return grammar_from("regex", params.regex)
    if params.choice is not None:
        return grammar_from("choice", json.dumps(params.choice))
    if params.grammar is not None:
        return grammar_from("grammar", params.grammar)
    schema = str(params.json or '{"type": "object"}')
    return LLMatcher.grammar_from_json_schema(
        schema, overrides={"whitespace_pattern": _JSON_WHITESPACE}
    )


def _after_prefix(prefix_rules: str, grammar: str) -> str:
    """A grammar for the rule `prefix` and then `grammar`."""
    is_json = grammar.lstrip().startswith("{")
    [answer] = json.loads(grammar)["grammars"] if is_json else [{"lark_grammar": grammar}]
    whole = {"lark_grammar": f"start: prefix @answer\n{prefix_rules}"}
    return json.dumps({"grammars": [whole, answer | {"name": "answer"}]})


def _cannot_enforce(reason: str) -> RefusalError:
    return RefusalError(f"structured_outputs cannot be enforced: {reason[:_LONGEST_ERROR].strip()}")
