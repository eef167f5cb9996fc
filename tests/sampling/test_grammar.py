"""Which tokens a grammar allows, without a model."""

import numpy as np
import pytest

from dsa_jax import RefusalError, SamplingParams, StructuredOutputsParams
from dsa_jax.sampling import bitmask
from dsa_jax.sampling.masks import Masks, RuleState
from dsa_jax.sampling.rules import RuleCompiler
from tests.text.checkpoints import END, TAG_IDS, make_tokenizer, nano_json

VOCAB = 544  # Wider than the tokenizer, as a model's is.


class Grammars:
    def __init__(self, folder, tags):
        self.tokenizer = make_tokenizer(folder, nano_json(tags))
        self.compiler = RuleCompiler(self.tokenizer, VOCAB, [END])

    def start(self, prompt="x", reasons=False, **form):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**form))
        return RuleState(self.compiler.compile(params, self.tokenizer.encode(prompt), reasons))

    def accepts(self, text, **options):
        """Whether each token of the text is allowed in its turn, and then EOS."""
        state = self.start(**options)
        for token in self.tokenizer.encode(text):
            if state.match_has_ended or token not in allowed(state)[0]:
                return False
            state.append(token)
        return state.match_has_ended or END in allowed(state)[0]


def allowed(state, proposals=()):
    """The ids that each row of a round may draw."""
    masks = Masks.build({0: state}, {0: proposals}, 1, len(proposals) + 1, VOCAB)
    return [{i for i in range(VOCAB) if bitmask.contains(row, i)} for row in masks.allowed[0]]


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("tagged"), tags=True)


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ({"json": {"type": "integer", "maximum": 20}}, ["20", "-7"], ["21", "1.5", ""]),
        ({"json": '{"enum": ["é", null]}'}, ['"é"', "null"], ['"e"']),
        ({"json": {}}, ["[1]", "true"], ["[1"]),
        (
            {"json_object": True},
            ["{}", '{"a": [1]}', "{" + " " * 8 + "}"],
            ["[]", "{" + " " * 9 + "}"],
        ),
        ({"regex": r"a+/\d"}, ["aa/1"], ["aa/", "a/12"]),
        ({"choice": ["a.b", 'say "x"', "a.b|c"]}, ["a.b", 'say "x"', "a.b|c"], ["axb", "c"]),
        ({"grammar": 'start: "(" start? ")"'}, ["(())"], ["(()"]),
        ({"grammar": 'root ::= "x" [0-9]+'}, ["x12"], ["x"]),
        ({"grammar": f'start: <[{TAG_IDS["<tool_call>"]}]> "a"'}, ["<tool_call>a"], ["a"]),
        ({"regex": ".*"}, ["", "a"], ["<tool_call>", "<|im_start|>"]),
    ],
    ids=str,
)
@pytest.mark.parametrize("thought", ["", "<think>hm</think>\n\n"])
def test_each_kind_of_form(grammars, form, good, bad, thought):
    for text in good + bad:
        assert grammars.accepts(thought + text, reasons=bool(thought), **form) == (text in good), (
            text
        )


@pytest.mark.parametrize("tags", [True, False], ids=["added tokens", "spelt out"])
def test_a_form_starts_after_the_reasoning(tmp_path, tags):
    grammars = Grammars(tmp_path, tags)
    for prompt, text, is_accepted in [
        ("x", "yes", True),
        ("x", "<think>\nno\n</think>yes", True),
        ("x", "<think>no</think>\n\nyes", True),
        ("x", "<think>no</think>\n\n\nyes", False),
        ("x", "<think>no</think>no", False),
        ("x", "<think>yes", False),
        ("x", "no</think>yes", False),
        ("x<think>\n", "no</think>\nyes", True),
        ("x<think>\n", "yes", False),
        ("x<think>\n\n</think>\n\n", "yes", True),
        ("x<think>\n\n</think>\n\n", "<think></think>yes", False),
    ]:
        found = grammars.accepts(text, prompt=prompt, reasons=True, choice=["yes"])
        assert found == is_accepted, (prompt, text)
    assert not grammars.accepts("<think>no</think>yes", choice=["yes"])


def test_the_rest_of_a_round_that_closes_the_reasoning_is_constrained(grammars):
    """vLLM's issue 34650."""
    encode = grammars.tokenizer.encode
    state = grammars.start("<think>", reasons=True, regex="[0-9]{3}")
    before = allowed(state)
    *thinking, first, second = allowed(state, encode("a</think>7"))
    digits = {encode(digit)[0] for digit in "0123456789"}
    assert all(set(encode("z")) < row for row in thinking)
    assert digits <= first and set(encode("z")).isdisjoint(first)
    assert all(grammars.tokenizer.decode([token]).isdecimal() for token in second)
    assert allowed(state) == before


def test_a_round_has_the_masks_of_plain_decoding_whatever_is_proposed(grammars):
    rng = np.random.default_rng(0)
    form = {"json": {"type": "array", "items": {"enum": [1, "ab", [None]]}, "maxItems": 3}}
    for _ in range(10):
        state, output = grammars.start(**form), []
        while not state.match_has_ended:
            twin, proposals, wanted = RuleState(state.rules, output), [], []
            while len(proposals) < 3 and not twin.match_has_ended:
                wanted += allowed(twin)
                proposals.append(int(rng.choice(sorted(wanted[-1]))))
                twin.append(proposals[-1])
            junk = rng.integers(-1, VOCAB, 2).tolist()
            assert allowed(state, proposals + junk)[: len(wanted)] == wanted
            output.append(int(rng.choice(sorted(wanted[0]))))
            state.append(output[-1])


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "exactly one.*has none"),
        ({"regex": "a", "json_object": True}, "has regex and json_object"),
        ({"regexp": "a"}, "did you mean 'regex'"),
        ({"json": "{"}, "the json schema"),
        ({"json": "[1]"}, "cannot be enforced"),
        ({"json": {"const": {1}}}, "cannot be written as JSON"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json": {"$ref": "#/$defs/absent"}}, "cannot be enforced"),
        ({"json": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"regex": "a" * (2**20 + 1)}, "the most is 1,048,576"),
        ({"choice": []}, "choice is empty"),
        ({"choice": "ab"}, "choice must be a list"),
        ({"choice": ["\ud800"]}, "not valid Unicode"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": ""}, "cannot be enforced"),
    ],
    ids=lambda value: str(value)[:50],
)
@pytest.mark.parametrize("reasons", [False, True])
def test_a_form_that_cannot_be_enforced_is_refused(grammars, form, cause, reasons):
    with pytest.raises(RefusalError, match=cause):
        grammars.start(reasons=reasons, **form)


def test_a_batch_under_one_form_has_matchers_that_share_no_lock(grammars, monkeypatch):
    """Copies of a matcher take turns, so each must be built anew, up to a limit."""
    import llguidance

    built, real = [], llguidance.LLMatcher

    class Counted:
        def __new__(cls, *arguments, **options):
            built.append(real(*arguments, **options))
            return built[-1]

    monkeypatch.setattr(llguidance, "LLMatcher", Counted)
    form = StructuredOutputsParams(regex="[xy]{3}z")
    counts = []
    for n in (1, 1, 6, 100, 1):
        rules = grammars.compiler.compile(SamplingParams(n=n, structured_outputs=form), [], False)
        counts.append(len(built))
    assert counts == [1, 2, 8, 64, 64]

    first, second = RuleState(rules), RuleState(rules)
    at_start = allowed(first)
    for token in grammars.tokenizer.encode("xyx"):
        first.append(token)
    assert allowed(first) != at_start == allowed(second)
