"""Where a reply's reasoning starts and ends. Each reply is read whole and as a stream."""

import pytest

from dsa_jax.text.reasoning import reasoning_after
from tests.protocol.scripted import (
    FORMATS,
    HI,
    SPELT,
    TEMPLATES,
    TOOLS,
    Chat,
    parts_of,
    with_template,
    xml_call,
)
from tests.text.checkpoints import CHATML, make_tokenizer, nano_json

THINKING, NOT_THINKING = ({"chat_template_kwargs": {"enable_thinking": x}} for x in (True, False))
CALL, READS = xml_call(path="a.txt"), [("read", {"path": "a.txt"})]


@pytest.mark.parametrize(
    ("script", "reasoning", "content"),
    [
        ("<think>\na\n\nb\n</think>\n\n\nc", "a\n\nb", "\nc"),
        ("<think>\n\n</think>\n\nc", None, "c"),
        ("<think>a</think></think>b</think>c", "a", "b</think>c"),
        ("<think>\ncut </thi", "cut </thi", ""),
        ("a <think>b</think>c", None, "a <think>b</think>c"),
        ("<thin", None, "<thin"),
    ],
)
def test_reasoning_ends_at_the_first_closing_tag(processor, script, reasoning, content):
    chat = Chat(with_template(processor, CHATML))
    assert parts_of(chat.reply(script)) == (reasoning, content, [])


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_ends_reasoning_that_the_model_leaves_open(processor, template):
    chat = Chat(with_template(processor, TEMPLATES[template]), tools=TOOLS, **THINKING)
    opening = "" if chat.prompt.endswith("<think>\n") else "<think>\n"
    for call in (write(path="a.txt") for write in FORMATS.values()):
        for gap, end in [("", ""), ("\n\n", "\n"), ("\n", "\n</think>\n\n"), ("\n", "\nDone.")]:
            choice = chat.reply(f"{opening}I need it.{gap}{call}{end}")
            assert parts_of(choice) == ("I need it.", None, READS)
            assert choice["finish_reason"] == "tool_calls"


DRAFT = f"Maybe\n{xml_call('delete_all')}\nNo, that is rash."


@pytest.mark.parametrize(
    ("script", "reason", "wanted"),
    [
        (f"{DRAFT}\n</think>\n\nI won't.", "stop", (DRAFT, "I won't.", [])),
        (f"{DRAFT}\n</think>\n\n{CALL}", "stop", (DRAFT, None, READS)),
        (f"{DRAFT}\n{CALL}", "stop", (DRAFT, None, READS)),
        (DRAFT, "length", (DRAFT, "", [])),
        (f"{DRAFT}\n</think>\n", "length", (DRAFT, "", [])),
        ("I use <tool_call> tags.\n</think>\n\nOK", "stop", ("I use <tool_call> tags.", "OK", [])),
        ("Hm.\n" + CALL.removeprefix("<tool_call>\n"), "stop", ("Hm.", None, READS)),
    ],
)
def test_a_call_that_the_model_only_drafts_stays_reasoning(processor, script, reason, wanted):
    assert parts_of(Chat(processor, tools=TOOLS).reply(script, reason)) == wanted


def test_without_tools_a_call_does_not_end_the_reasoning(processor):
    assert parts_of(Chat(processor).reply(f"Hm.\n{CALL}")) == (f"Hm.\n{CALL}", "", [])


@pytest.mark.parametrize("template", TEMPLATES)
def test_with_thinking_off_an_answer_may_start_with_the_tag(processor, template):
    form = {"structured_outputs": {"choice": ["<think>a"]}}
    chat = Chat(with_template(processor, TEMPLATES[template]), **form, **NOT_THINKING)
    for script in ("<think>a", f"{SPELT}think>a"):
        assert parts_of(chat.reply(script)) == (None, "<think>a", [])


def test_where_the_model_may_reason_its_tokens_tell_an_answer_from_the_tag(processor):
    chat = Chat(with_template(processor, CHATML), structured_outputs={"choice": ["<think>a"]})
    assert parts_of(chat.reply(f"{SPELT}think>a")) == (None, "<think>a", [])
    assert parts_of(chat.reply(f"<think>\nb\n</think>\n\n{SPELT}think>a")) == ("b", "<think>a", [])
    assert parts_of(chat.reply("<think>\nb", "length")) == ("b", "", [])


def test_a_closing_tag_that_is_spelt_out_is_part_of_the_reasoning(tagged):
    choice = Chat(tagged).reply(f"They wrote {SPELT}/think> here.\n</think>\n\nYes")
    assert parts_of(choice) == ("They wrote </think> here.", "Yes", [])


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("<think>\n" + "Let me see. " * 20, ("b", "c")),
        ("<think>\na\n</think>\n\n" + "It is " * 20, (None, "b</think>c")),
    ],
    ids=["inside the reasoning", "after it"],
)
def test_a_continued_turn_goes_on_where_it_stands(processor, written, wanted):
    messages = [*HI, {"role": "assistant", "content": written}]
    chat = Chat(processor, messages, continue_final_message=True)
    assert parts_of(chat.reply("b</think>c"))[:2] == wanted


@pytest.mark.parametrize(
    ("prompt", "wanted"),
    [
        ("<|im_start|>assistant\n<think>\nSo far, " + "so good. " * 20, "is open"),
        ("Q: Why? A: <think>\n", "is open"),
        ("<think>\na</think>\n\n" + "It is " * 20, None),
        ("<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n", "may open"),
        ("<think>\n</think>a<|im_end|>\n<|im_start|>assistant\n", "may open"),
        ("What does the tag <think> mean?", "may open"),
    ],
)
def test_the_last_turn_of_a_plain_prompt_decides_too(processor, prompt, wanted):
    assert reasoning_after(processor.tokenizer, processor.tokenizer.encode(prompt)) == wanted


def test_tags_that_are_special_tokens_are_still_parsed(tagged, tmp_path):
    stored = nano_json(tags=True)
    stored["added_tokens"] = [token | {"special": True} for token in stored["added_tokens"]]
    processor = with_template(tagged, CHATML)
    processor.tokenizer = make_tokenizer(tmp_path, stored, chat_template=TEMPLATES["XML"])
    choice = Chat(processor, tools=TOOLS).reply(f"Hm.\n</think>\n\nSure.\n{CALL}")
    assert parts_of(choice) == ("Hm.", "Sure.", READS)
