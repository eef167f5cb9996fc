"""Whatever happens to the tags of a reply, the reply is usable.

Set DSA_JAX_TEST_FUZZ_SECONDS to go on with further seeds for that long.
"""

import collections
import itertools
import json
import os
import random
import re
import time

import pytest

from tests.protocol.scripted import (
    FORMATS,
    HI,
    SPELT,
    TEMPLATES,
    TOOLS,
    Chat,
    calls_of,
    with_template,
)

TAG = re.compile(r'</?[a-z_]+(?:=\w*)?>|[{}\[\]",:]')
TEXTS = ["a.txt", "", "数据 é", 'x "y" \\', "x </parameter> y", "a\n\n<b>\n", "{", "<|im_end|>"]
VALUES = {
    "path": TEXTS,
    "lines": [3, -1],
    "flag": [True],
    "maybe": [None, "7"],
    "tree": [{"a": [1, {"b": "</tool_call>"}]}],
    "untyped": [{"a": 1}, "b"],
}
SCRAPS = [*"\n '\\{}[]<>,:\x00", SPELT, "```", r"\ud800", r"\u12", "[" * 200, "9" * 50, "\n" * 150]
SCRAPS += ["<think>", "</think>", "<tool_call>", "<function=read>", '{"name": "read"', "<arg_key>"]
BODIES = [
    {},
    {"reasoning_effort": "none"},
    {"parallel_tool_calls": False},
    {"reasoning_effort": "none", "tool_choice": "required"},
    {"tools": [{"type": "custom", "custom": {"name": "read"}}, TOOLS[1]]},
]


def well_formed(rng, write, is_thinking):
    parts = ["I need it.\n</think>\n"] if is_thinking else []
    parts += rng.choice([[], ["Sure."]])
    for _ in range(rng.randint(1, 3)):
        names = rng.sample(list(VALUES), rng.randrange(4))
        parts.append(write(**{name: rng.choice(VALUES[name]) for name in names}))
    return "\n".join(parts)


def damaged(rng, text):
    """Drops, repeats and cuts tags, and now and then adds a scrap."""
    for _ in range(rng.randrange(5)):
        if not (tags := list(TAG.finditer(text))):
            break
        tag = rng.choice(tags)
        cut, scrap = tag[0][: rng.randrange(len(tag[0]))], rng.choice(SCRAPS) + tag[0]
        new = rng.choice(["", tag[0] * 2, f"{tag[0]}\n{tag[0]}", cut, scrap])
        text = text[: tag.start()] + new + text[tag.end() :]
    return text[: rng.randrange(len(text) + 1)] if rng.random() < 0.3 else text


def check_reply(rng, chat, write):
    """One damaged reply's message, after checks of its calls and of its stream."""
    script = damaged(rng, well_formed(rng, write, chat.prompt.endswith("<think>\n")))
    reason = rng.choice(["stop", "stop", "length"])
    choice = chat.reply(script, reason, steps=rng.choices([1, 2, 5, 20, 100], k=3))
    calls = choice["message"].get("tool_calls", [])
    for call in calls[:-1] if reason == "length" else calls:
        if call["type"] == "function":
            json.loads(call["function"]["arguments"], parse_constant=pytest.fail)
    json.dumps(choice, ensure_ascii=False).encode()
    return choice["message"]


def check_history(processors, messages):
    result = {"role": "tool", "content": "OK"}
    history = [turn for message in messages for turn in (*HI, message, result)]
    for processor in processors:
        assert processor.tokenizer.encode_chat(history, {"tools": TOOLS})


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_calls_parse_streams_add_up_and_replies_are_accepted_as_history(processor, write):
    processors = [with_template(processor, source) for source in TEMPLATES.values()]
    chats = [Chat(processor, **{"tools": TOOLS} | body) for body in BODIES]
    deadline = time.monotonic() + float(os.environ.get("DSA_JAX_TEST_FUZZ_SECONDS", 0)) / 6
    counts = collections.Counter()
    for seed in itertools.count():
        rng = random.Random(seed)
        messages = [check_reply(rng, rng.choice(chats), write) for _ in range(100)]
        check_history(processors, messages)
        counts.update(replies=100, calls=sum(len(x.get("tool_calls", [])) for x in messages))
        if time.monotonic() > deadline:
            break
    print(dict(counts))
    assert counts["calls"] > counts["replies"] / 2


@pytest.mark.parametrize("write", FORMATS.values(), ids=FORMATS)
def test_undamaged_calls_come_back_as_they_were_written(tagged, write):
    rng, chat = random.Random(0), Chat(tagged, tools=TOOLS, reasoning_effort="none")
    for _ in range(40):
        names = rng.sample(list(VALUES), rng.randrange(4))
        arguments = {name: rng.choice(VALUES[name]) for name in names}
        script = write(**arguments).replace("<|", f"{SPELT}|")
        [(_, found)] = calls_of(chat.reply(script, steps=[rng.randint(1, 9)]))
        assert json.loads(found) == arguments
