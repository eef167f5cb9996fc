"""How one request is sampled, and when it stops.

Each field of `SamplingParams` declares its check and its description once. The class's docstring
and the command line's flags come from those.
"""

import copy
import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from dsa_jax.common import checks
from dsa_jax.common.files import parse_json
from dsa_jax.errors import RefusalError

MAX_LOGPROBS = 20
MAX_COMPLETIONS = 16384
MAX_BIASED_TOKENS = 1024
MAX_BIAS = 100.0
MAX_BAD_WORDS = 4096
MAX_GRAMMAR_CHARACTERS = 1 << 20

type Check = Callable[[str, Any], Any]  # Takes a name and a value, and returns the value to keep.


@checks.strict_keywords
@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an output must have. Give exactly one.

    Attributes:
        json: A JSON schema, as a dict or as text. It is kept as text.
        regex: A regular expression that the whole output matches.
        choice: Texts, of which the output is one.
        grammar: A grammar in Lark's syntax, or in GBNF.
        json_object: True asks for any JSON object.
    """

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if self.json_object is not None and not checks.flag("json_object", self.json_object):
            object.__setattr__(self, "json_object", None)
        given = [name for name, value in vars(self).items() if value is not None]
        if len(given) != 1:
            raise RefusalError(
                f"structured_outputs takes exactly one of {checks.one_of(vars(self))}, "
                f"and has {' and '.join(given) or 'none'}"
            )
        if self.json is not None:
            object.__setattr__(self, "json", _schema_text(self.json))
        elif self.choice is not None:
            choices = tuple(_text("each choice", text) for text in _items("choice", self.choice))
            if not choices:
                raise RefusalError("choice is empty: give at least one text")
            _check_grammar_size("choice", sum(len(text) + 1 for text in choices))
            object.__setattr__(self, "choice", choices)
        elif not self.json_object:
            [name] = given
            _check_grammar_size(name, len(_text(name, getattr(self, name))))


def _schema_text(schema: Any) -> str:
    if isinstance(schema, Mapping):
        try:
            schema = json.dumps(dict(schema), allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RefusalError(f"the json schema cannot be written as JSON: {error}") from None
    if not isinstance(schema, str):
        raise RefusalError(f"json must be a schema, as a dict or as text, not {schema!r}")
    _check_grammar_size("json", len(_text("json", schema)))
    parse_json(schema, "the json schema")
    return schema


def _check_grammar_size(name: str, characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise RefusalError(
            f"{name} has {characters:,} characters, and the most is {MAX_GRAMMAR_CHARACTERS:,}"
        )


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RefusalError(f"{name} must be text, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RefusalError(f"{name} is not valid Unicode at character {error.start}") from None
    return value


def _items(name: str, value: Any) -> tuple[Any, ...]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple | set | frozenset | range | None):
        raise RefusalError(f"{name} must be a list, not {value!r}")
    return tuple(value or ())


def _integer(least: int, most: float = math.inf) -> Check:
    return lambda name, value: checks.integer(name, value, least, most)


def _number(least: float, most: float, above: bool = False) -> Check:
    return lambda name, value: checks.number(name, value, least, most, above)


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _seed(name: str, value: Any) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed


def _strings(name: str, value: Any) -> tuple[str, ...]:
    strings = _items(name, [value] if isinstance(value, str) else value)
    if not all(isinstance(text, str) and text for text in strings):
        raise RefusalError(f"{name} must hold strings that are not empty, not {value!r}")
    return strings


def _bad_words(name: str, value: Any) -> tuple[str, ...]:
    words = _strings(name, value)
    checks.integer(f"the number of {name}", len(words), 0, MAX_BAD_WORDS)
    return words


def _token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(checks.integer(f"each of {name}", token, 0) for token in _items(name, value))


def _allowed_ids(name: str, value: Any) -> tuple[int, ...]:
    if not (ids := _token_ids(name, value)):
        raise RefusalError(f"{name} is empty, so no token could be drawn")
    return ids


def _logit_bias(name: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RefusalError(f"{name} must be a dict from token ids to numbers, not {value!r}")
    checks.integer(f"the number of tokens in {name}", len(value), 0, MAX_BIASED_TOKENS)
    biases = {}
    for key, bias in value.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20  # As JSON has keys.
        token = checks.integer(f"each token id of {name}", int(key) if is_digits else key, 0)
        if not isinstance(bias, float | np.floating) or not math.isinf(bias):
            bias = checks.number(f"each bias of {name}", bias, -math.inf)
        biases[token] = min(max(float(bias), -MAX_BIAS), MAX_BIAS)
    return biases


def _structured_outputs(name: str, value: Any) -> StructuredOutputsParams:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return StructuredOutputsParams(**value)
    if not isinstance(value, StructuredOutputsParams):
        raise RefusalError(f"{name} must be a StructuredOutputsParams, not {value!r}")
    return value


class Param(NamedTuple):
    """Declares a field of `SamplingParams`.

    `flag_type` is what its flag takes: a list for a flag that repeats, and `dict` for JSON.
    """

    flag_type: Any
    check: Check
    description: str


@checks.strict_keywords
@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """How to complete a prompt. Fields can be assigned, and each request takes a copy.

    Logits pass through `logit_bias`, the masks (`allowed_token_ids`, `bad_words`, `min_tokens` and
    `structured_outputs`), the penalties, temperature, `min_p`, `top_k` and `top_p`, in that order.
    """

    n: Annotated[
        int, Param(int, _integer(1, MAX_COMPLETIONS), "Completions of each prompt, up to 16,384.")
    ] = 1
    temperature: Annotated[float, Param(float, _number(0, 1e6), "0 is greedy.")] = 1.0
    top_p: Annotated[
        float,
        Param(float, _number(0, 1, True), "Keeps the likeliest tokens up to this probability."),
    ] = 1.0
    top_k: Annotated[
        int, Param(int, _integer(-1), "Keeps this many tokens. 0 and -1 keep all.")
    ] = 0
    min_p: Annotated[
        float, Param(float, _number(0, 1), "Drops tokens below this share of the likeliest.")
    ] = 0.0
    presence_penalty: Annotated[
        float, Param(float, _number(-2, 2), "Subtracted from the logit of a generated token.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, Param(float, _number(-2, 2), "Subtracted for each time that it was generated.")
    ] = 0.0
    repetition_penalty: Annotated[
        float,
        Param(float, _number(1e-6, 1e6), "Above 1, lowers the prompt's and the output's tokens."),
    ] = 1.0
    seed: Annotated[
        int | None, Param(int, _optional(_seed), "Makes sampling repeatable. -1 means none.")
    ] = None
    max_tokens: Annotated[
        int | None, Param(int, _optional(_integer(1)), "Most tokens to generate.")
    ] = 16
    stop: Annotated[
        str | Sequence[str] | None, Param(list[str], _strings, "Strings that end the output.")
    ] = ()
    stop_token_ids: Annotated[
        Sequence[int] | None, Param(list[int], _token_ids, "Tokens that end the output.")
    ] = ()
    ignore_eos: Annotated[
        bool, Param(bool, checks.flag, "Generates past end-of-sequence tokens.")
    ] = False
    logprobs: Annotated[
        int | None,
        Param(
            int,
            _optional(_integer(0, MAX_LOGPROBS)),
            "Reports each generated token's logprob, and this many of the likeliest.",
        ),
    ] = None
    prompt_logprobs: Annotated[
        int | None, Param(int, _optional(_integer(0, MAX_LOGPROBS)), "The same for the prompt.")
    ] = None
    min_tokens: Annotated[
        int, Param(int, _integer(0), "No EOS or stop ends the output within this many tokens.")
    ] = 0
    logit_bias: Annotated[
        Mapping[int, float] | None,
        Param(dict, _optional(_logit_bias), "By token id, a bias to add, clamped to +-100."),
    ] = None
    allowed_token_ids: Annotated[
        Sequence[int] | None, Param(list[int], _optional(_allowed_ids), "The only tokens to draw.")
    ] = None
    bad_words: Annotated[
        Sequence[str] | None, Param(list[str], _bad_words, "Words that the output cannot finish.")
    ] = ()
    structured_outputs: Annotated[
        StructuredOutputsParams | None,
        Param(
            dict,
            _optional(_structured_outputs),
            "The output's form: one of json, regex, choice, grammar and json_object.",
        ),
    ] = None
    include_stop_str_in_output: Annotated[
        bool, Param(bool, checks.flag, "Keeps the stop string or token in the text.")
    ] = False
    skip_special_tokens: Annotated[
        bool, Param(bool, checks.flag, "Leaves control tokens out of the text.")
    ] = True
    detokenize: Annotated[
        bool, Param(bool, checks.flag, "Makes the text. Without it, there are only token ids.")
    ] = True

    def __setattr__(self, name: str, value: Any) -> None:
        checks.known_names("SamplingParams field", [name], PARAMS)
        super().__setattr__(name, PARAMS[name].check(name, value))

    def __post_init__(self) -> None:
        """Checks the fields against each other. Assignments do not, as they come one at a time."""
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RefusalError(
                f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}"
            )
        if self.stop and not self.detokenize:
            raise RefusalError("stop strings are found in the text, so they need detokenize=True")

    def __hash__(self) -> int:
        biases = frozenset((self.logit_bias or {}).items())
        return hash(tuple((vars(self) | {"logit_bias": biases}).values()))

    def clone(self) -> "SamplingParams":
        """A checked copy, which later changes to this one do not reach."""
        twin = copy.copy(self)
        twin.logit_bias = self.logit_bias  # Assignment copies it. The other fields are immutable.
        twin.__post_init__()
        return twin


PARAMS: dict[str, Param] = {
    name: annotation.__metadata__[0] for name, annotation in SamplingParams.__annotations__.items()
}
SamplingParams.__doc__ = "\n    ".join(
    [
        f"{SamplingParams.__doc__}\nAttributes:",
        *(f"{name}: {param.description}" for name, param in PARAMS.items()),
    ]
)
