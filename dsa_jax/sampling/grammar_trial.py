"""The child process in which a new grammar is compiled first, where a crash harms nothing.

Compiling takes the same work whatever the vocabulary, so a stand-in for it is enough here.
"""

import functools
import itertools
import os
import sys
import time
import types
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from dsa_jax.common.limited_process import serve
from dsa_jax.sampling import grammar_source

STACK_MIB = 32
_LONGEST_ERROR = 500  # llguidance quotes the grammar.

type AddedTokens = tuple[tuple[int, str], ...]


def try_grammar(
    form: Mapping[str, Any], prefix_rules: str | None, vocab_size: int, added: AddedTokens
) -> dict[str, Any]:
    """An `error`, or else the grammar's `source`, its `budget`, and the `seconds` to compile it.

    If `can_swell` is set, a later mask can make its lexer large.
    """
    tokenizer = _stand_in(vocab_size, added)
    try:
        grammar, shape = grammar_source.translate(form)
        budget = grammar_source.budget_for(shape)
        # The form alone comes first, since a prefix would hide that it matches nothing.
        for rules in dict.fromkeys([None, prefix_rules]):
            source, start = grammar_source.serialize(grammar, rules), time.process_time()
            matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(**budget))
            matcher.compute_bitmask()
            # A warning is about a part of a schema that would be ignored.
            for problem in filter(None, [matcher.get_error(), *matcher.get_grammar_warnings()]):
                raise ValueError(problem)
    except RecursionError:
        return {"error": "it nests too deeply"}
    except ValueError as error:
        return {"error": str(error)[:_LONGEST_ERROR]}
    return {
        "source": source,
        "budget": budget,
        "seconds": time.process_time() - start,
        "can_swell": shape.regex_branches > grammar_source.MANY_BRANCHES,
    }


@functools.lru_cache(4)
def _stand_in(vocab_size: int, added: AddedTokens) -> LLTokenizer:
    """A vocabulary with the model's added tokens, and otherwise only a token for each byte."""
    named = {token: text.encode() for token, text in added}
    tokens = [named.get(token, b"") for token in range(max(vocab_size, len(named) + 256))]
    unnamed = (token for token in itertools.count() if token not in named)
    for byte, token in zip(range(256), unnamed, strict=False):
        tokens[token] = bytes([byte])
    wrapper: Any = types.SimpleNamespace(
        is_tokenizer_wrapper=True,
        tokens=tokens,
        special_token_ids=list(named),
        eos_token_id=None,
        bos_token_id=None,
    )
    return LLTokenizer(wrapper, slices=[])


if __name__ == "__main__":
    os.nice(10)  # On a busy host, the requests that are running come first.
    sys.setrecursionlimit(50_000)  # A chain of rules is measured by recursion.
    serve(try_grammar, STACK_MIB)
