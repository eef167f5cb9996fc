"""Reads from a prompt whether its output starts inside the model's reasoning."""

from collections.abc import Sequence
from typing import Literal

from dsa_jax.text.tags import THINK_END, THINK_START, TagMarker, marked
from dsa_jax.text.tokenizer import Tokenizer

# Where an output starts: it may open `<think>`, its prompt has done so, or it is all answer.
type Reasoning = Literal["may open", "is open"] | None


def reasoning_after(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Reasoning:
    """The last think tag of the prompt's last turn decides, however much text follows it."""
    turn = _last_turn(tokenizer, prompt_ids)
    text = tokenizer.decode(turn, skip_special_tokens=False)
    text = "\n" + TagMarker(tokenizer, shows_special=True).mark(text, turn).rstrip()
    start, end = (
        marked(tag) if tag in tokenizer.tag_tokens.values() else tag
        for tag in (THINK_START, THINK_END)
    )
    # In the middle of a line, the prompt only talks about the tag.
    if text.endswith(start) or text.rfind("\n" + start) > text.rfind(end):
        return "is open"
    return None if end in text else "may open"


def _last_turn(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> Sequence[int]:
    for index in reversed(range(len(prompt_ids))):
        if prompt_ids[index] in tokenizer.turn_tokens:
            return prompt_ids[index + 1 :]
    return prompt_ids
