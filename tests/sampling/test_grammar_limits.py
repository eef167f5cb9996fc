"""A grammar that is too costly harms only its own request, and large honest ones work."""

import json
import random

import pytest

from dsa_jax import RefusalError
from dsa_jax.common.limited_process import Limits
from dsa_jax.protocol.tools import ToolUse
from dsa_jax.sampling import grammar
from dsa_jax.sampling.masks import RuleState
from tests.sampling.support import Grammars, allowed

AMBIGUOUS = "start: s\ns: s s | s s s | /[a-z ]/"


def chain(length):
    """Flat definitions, each of which refers to the next."""
    links = {
        f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}}
        for i in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


def labels(count):
    rng = random.Random(0)
    return ["".join(rng.choices("etaoinshrdlu ", k=8)) for _ in range(count)]


def test_a_deep_schema_works(grammars):
    assert grammars.accepts('{"a": {"a": {}}}', json=chain(1000))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({"json": chain(10_000)}, "nests too deeply"),
        ({"grammar": f"start: %json {json.dumps(chain(10_000))}"}, "nests too deeply"),
        ({"grammar": "root ::= " + "(" * 5000 + '"a"' + ")" * 5000}, "recursion depth"),
        ({"regex": "a?" * 50_000}, "more than 64 MiB"),
        ({"json": {"type": "string", "pattern": "^" + "a?" * 50_000 + "$"}}, "MiB|budget"),
        ({"json": {"properties": dict.fromkeys(map(str, range(1025)), True)}}, "1,025 optional"),
        ({"grammar": 'start: "a" b\nb: ' + '"b" | ' * 9000 + '"c"'}, "9,000 alternatives"),
        ({"grammar": 'start: "a" p::0\np::_: p::incr([0:40]) | "b"'}, "parameters"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_costly_form_is_refused_and_the_next_one_works(grammars, monkeypatch, form, cause):
    monkeypatch.setattr(grammar.LARGE, "limits", Limits(5, 64))  # It is reached sooner.
    with pytest.raises(RefusalError, match=cause):
        grammars.start(**form)
    with monkeypatch.context() as patch, pytest.raises(RefusalError, match=cause):
        patch.setattr(grammar.SMALL, "process", None)  # A refusal is remembered.
        grammars.start(**form)
    assert grammars.accepts(cause, choice=[cause])


@pytest.mark.parametrize(
    "form",
    [{"regex": "ba{1000000000}"}, {"grammar": 'start: "b" s\ns: "a" s'}],
    ids=["a long run", "an endless rule"],
)
def test_fixed_text_of_any_length_costs_one_token_at_a_time(grammars, form):
    assert grammars.sample(grammars.start(**form), random.Random(0), max_tokens=20) is None


def run_until_dead_end(grammars, state, text):
    for count, token in enumerate(grammars.tokenizer.encode(text)):
        allowed(state)
        if state.dead_end:
            return count
        state.append(token)
    return None


@pytest.mark.parametrize(
    "form",
    [
        {"grammar": AMBIGUOUS},
        {"grammar": f'{AMBIGUOUS} | "#" w\nw: ' + " | ".join(f'"w{i}"' for i in range(200))},
        {"grammar": 'start: a\nT: "t"\n%import common.WS a: a a a | a a | /[a-z]/'},
        {"grammar": "start: (((/[a-z]/+)+)+)+"},
        {"grammar": "root ::= s\ns ::= s s s | s s | [a-z ]"},
        {"regex": "q{9}" + "q?" * 5000},
    ],
    ids=["Lark", "padded", "hidden", "repeats", "GBNF", "regex"],
)
def test_a_mask_past_its_budget_fails_at_the_same_token_every_time(grammars, form):
    states = [grammars.start(**form) for _ in range(2)]
    first, second = (run_until_dead_end(grammars, state, "q" * 200) for state in states)
    assert first == second and 5 < first < 150
    assert "more work than its budget" in states[0].dead_end


def test_a_sequence_that_exhausts_a_shared_lexer_does_not_take_others_with_it(grammars):
    culprit = grammars.start(regex="z+|q{9}" + "q?" * 5000)
    running, waiting = RuleState(culprit.rules), RuleState(culprit.rules)
    assert run_until_dead_end(grammars, running, "zz") is None
    assert run_until_dead_end(grammars, culprit, "q" * 20) is not None
    assert run_until_dead_end(grammars, running, "zzz") is None
    assert run_until_dead_end(grammars, waiting, "zzz") is None
    assert allowed(running) == allowed(waiting)


def test_long_lists_work(grammars):
    many, few = labels(20_000), labels(3000)
    last = json.dumps(few[-1])
    assert grammars.accepts(many[-1], choice=many)
    assert grammars.accepts(f"[{last}, {last}]", json={"items": {"enum": many}})
    assert grammars.accepts(last, json={"anyOf": [{"const": x} for x in few]})
    assert grammars.accepts(few[-1], grammar="start: " + " | ".join(map(json.dumps, few)))


def test_a_recursive_grammar_of_a_usual_size_works(grammars):
    levels = [f'e{i}: e{i + 1} | e{i} "+{i} " e{i + 1} | e{i} "-{i} " e{i + 1}' for i in range(20)]
    calls = " | ".join(f'"f{i}(" e0 ("," e0)* ")"' for i in range(100))
    lark = "\n".join(["start: e0", *levels, f"e20: /[0-9]/ | {calls}"])
    assert grammars.accepts("f7(1+3 2,f99(" * 10 + "3" + "))" * 10, grammar=lark)


def test_the_most_optional_properties_work(grammars):
    schema = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(1024)}}
    assert grammars.accepts('{"p1": 1,\n "p999": 2, "p1023": 3}', json=schema)
    assert not grammars.accepts('{"p7": "a"}', json=schema)


def test_the_most_tools_work(tmp_path):
    grammars = Grammars(tmp_path, chat_template="<tool_call><function=")
    parameters = {"properties": {"a": {"enum": list("abcdefghij")}, "b": {"type": "integer"}}}
    functions = [{"function": {"name": f"f{i}", "parameters": parameters}} for i in range(1024)]
    form = ToolUse.of(functions, "required", parallel=True).output_form(grammars.tokenizer, None)
    call = (
        "<tool_call>\n<function=f1023>\n<parameter=a>\nj\n</parameter>\n</function>\n</tool_call>"
    )
    assert grammars.accepts(f"{call}\n{call}", grammar=form.grammar)
