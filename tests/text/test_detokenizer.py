import random

import pytest

from dsa_jax.text.detokenizer import Detokenizer, text_offsets
from dsa_jax.text.tokenizer import Tokenizer
from tests.support import NANO
from tests.text.checkpoints import (
    END_OF_TEXT,
    MASK,
    START,
    make_tokenizer,
    nano_json,
    sentencepiece_json,
)

TOKENIZER = Tokenizer(NANO)
PARTS = ["é", "你好", "🙂", " the", "ab", "a", "b", "\n", "\ufffd"]
LEAD_BYTE = TOKENIZER.encode("数")[0]


def stream(ids, stop=(), prompt=(), tokenizer=TOKENIZER):
    """The finished detokenizer, after checking that nothing shown was taken back."""
    detokenizer, shown = Detokenizer(tokenizer, prompt, stop), ""
    for token_id in ids:
        detokenizer.extend([token_id])
        assert detokenizer.stable_text.startswith(shown)
        shown = detokenizer.stable_text
    detokenizer.finish()
    assert detokenizer.text.startswith(shown)
    assert detokenizer.stable_text == detokenizer.text
    return detokenizer


def random_ids(rng):
    """Any tokens at all, or mostly broken characters."""
    broken = TOKENIZER.encode("你🙂")
    pool = rng.choice([range(MASK + 5), broken, [*broken, 64, START, 9999]])
    return rng.choices(pool, k=rng.choice([6, 100]))


@pytest.mark.parametrize("seed", range(60))
def test_only_whole_characters_before_any_stop_string_are_shown(seed):
    rng = random.Random(seed)
    whole = "".join(rng.choices(PARTS, k=30))
    stops = ["".join(rng.choices(PARTS[:-1], k=2)) for _ in range(seed % 3)]
    # The one that is complete first wins, and of those that end together the longest.
    found = sorted((whole.find(s) + len(s), whole.find(s)) for s in stops if s in whole)
    wanted = whole[: found[0][1]] if found else whole
    assert stream(TOKENIZER.encode(whole), stops, TOKENIZER.encode("prompt 🙂")).text == wanted


def test_pieces_add_up_to_the_plain_text():
    rng = random.Random(0)
    for _ in range(150):
        ids, prompt = random_ids(rng), TOKENIZER.encode(rng.choice(PARTS))
        assert stream(ids, ["a never"], prompt).text == TOKENIZER.decode(ids), ids


def test_replaying_ids_rebuilds_the_same_state():
    rng = random.Random(1)
    for _ in range(150):
        ids, stop = random_ids(rng), rng.sample(["aa", "a<|im", "|>a", "你", "e"], 2)
        replayed, streamed = Detokenizer(TOKENIZER, [], stop), stream(ids, stop)
        replayed.extend(ids)
        replayed.finish()
        assert (replayed.text, replayed.stop_found) == (streamed.text, streamed.stop_found)


@pytest.mark.parametrize(
    ("written", "stop", "text"),
    [
        ("a<|im_start|>b", "<|im_start|>", "a"),
        ("a<|mask|>b<|im_start|>user", "<|im_start|>user", "ab"),
        ("ab\n<|im_start|>c", "b\n<|im", "a"),
        ("xa<|mask|>b", "ab", "x"),
        ("aaab", "aab", "a"),
    ],
)
def test_stop_strings_see_special_tokens_and_also_past_them(written, stop, text):
    detokenizer = stream(TOKENIZER.encode(written + " more"), [stop])
    assert (detokenizer.text, detokenizer.stop_found) == (text, stop)


def test_a_partial_character_before_a_special_stop_is_kept():
    assert stream([64, LEAD_BYTE, START, 64], ["<|im_start|>"]).text == "a\ufffd"


def test_a_stop_string_in_a_token_that_ends_in_a_partial_character(tmp_path):
    stored = nano_json()
    stored["added_tokens"] = []
    stored["model"]["vocab"]["abæ"] = 511  # The bytes a, b and 0xE6.
    detokenizer = Detokenizer(make_tokenizer(tmp_path, stored), [], ["b"])
    detokenizer.extend([511])
    assert (detokenizer.text, detokenizer.stop_found) == ("a", "b")


def test_only_what_could_start_a_stop_string_is_held_back():
    detokenizer = Detokenizer(TOKENIZER, TOKENIZER.encode("a"), ["abc"])
    detokenizer.extend(TOKENIZER.encode("bc ab"))
    assert (detokenizer.text, detokenizer.stable_text) == ("bc ab", "bc ")
    detokenizer.extend(TOKENIZER.encode("d"))
    assert detokenizer.stable_text == "bc abd"


def test_a_character_cut_by_the_budget_appears_only_at_the_end():
    detokenizer = Detokenizer(TOKENIZER, [], ())
    detokenizer.extend(TOKENIZER.encode("a🙂")[:-1])
    assert detokenizer.stable_text == "a"
    detokenizer.finish()
    assert detokenizer.text == "a\ufffd"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    ids = TOKENIZER.encode("a🙂b")
    assert stream(ids[-2:], prompt=ids[:-2]).text == "\ufffdb"


def test_a_decoder_that_drops_a_leading_space_loses_none(tmp_path):
    tokenizer = make_tokenizer(tmp_path, sentencepiece_json())
    prompt, ids = tokenizer.encode("a"), tokenizer.encode("b<s> a 你 b")
    assert stream(ids, prompt=prompt, tokenizer=tokenizer).text == " b a 你 b"
    assert text_offsets(tokenizer, prompt, ids) == [0, 2, 2, 4, 5, 5, 5, 6]


def test_a_bad_byte_does_not_spoil_the_character_before_it(tmp_path):
    tokenizer = make_tokenizer(tmp_path, sentencepiece_json())
    ids = [tokenizer.backend.token_to_id(x) for x in ["<0xC3>", "<0xA9>", "<0xE4>", "a", "▁b"]]
    assert stream(ids, tokenizer=tokenizer).text == "é\ufffda b"


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [
        ([], []),
        ([END_OF_TEXT, *TOKENIZER.encode("in"), 64, 64], [0, 0, 2, 3]),
        (TOKENIZER.encode("a数b"), [0, 1, 1, 1, 2]),
        ([LEAD_BYTE, LEAD_BYTE, 64, 9999, LEAD_BYTE, START], [0, 1, 2, 3, 3, 4]),
    ],
)
def test_offsets_are_places_in_the_text(ids, offsets):
    assert text_offsets(TOKENIZER, [64], ids) == offsets


def test_each_offset_is_that_of_the_character_with_the_tokens_first_byte():
    rng = random.Random(2)
    for _ in range(100):
        ids, written = random_ids(rng), b""
        for token_id, offset in zip(ids, text_offsets(TOKENIZER, [], ids), strict=True):
            if TOKENIZER.decode([token_id]):
                spelling = TOKENIZER.token_bytes(token_id)
                assert offset == len((written + spelling[:1]).decode(errors="replace")) - 1, ids
                written += spelling
