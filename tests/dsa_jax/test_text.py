import random

import pytest

from dsa_jax.engine.text import Text
from dsa_jax.models.tokenizer import Tokenizer
from tests.support import NANO

TOKENIZER = Tokenizer(NANO)
PARTS = ["é", "你好", "🙂", " the", "ab", "a", "b", "\n", "\ufffd"]


@pytest.mark.parametrize("seed", range(60))
def test_only_whole_characters_before_any_stop_string_are_shown(seed):
    rng = random.Random(seed)
    whole = "".join(rng.choices(PARTS, k=30))
    stops = ["".join(rng.choices(PARTS[:-1], k=2)) for _ in range(seed % 3)]
    # The one that is complete first wins, and of those that end together the longest.
    found = sorted((whole.find(s) + len(s), whole.find(s)) for s in stops if s in whole)
    wanted = whole[: found[0][1]] if found else whole
    ids = TOKENIZER.encode("prompt 🙂")
    text = Text(TOKENIZER.decode, ids, stops)
    for token in TOKENIZER.encode(whole):
        ids.append(token)
        text.update(ids)
        assert wanted.startswith(text.settled())
    text.update(ids, final=True)
    assert text.value == wanted


def test_a_character_cut_by_the_budget_appears_only_at_the_end():
    ids, text = TOKENIZER.encode("a🙂")[:-1], Text(TOKENIZER.decode, [], ())
    text.update(ids)
    assert "\ufffd" not in text.settled()
    text.update(ids, final=True)
    assert text.value == "a\ufffd"


def test_a_decoder_that_drops_a_leading_space_loses_none():
    words, ids = ["Hello", " big", "", " world"], [0]
    text = Text(lambda ids: "".join(words[i] for i in ids).lstrip(), ids, ())
    for token in (1, 2, 3):
        ids.append(token)
        text.update(ids)
    assert text.value == " big world"
