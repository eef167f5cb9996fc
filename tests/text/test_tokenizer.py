import json
import random

import pytest

from dsa_jax.errors import RefusalError
from dsa_jax.text.tokenizer import Tokenizer
from tests.support import NANO
from tests.text.checkpoints import (
    CHATML,
    END,
    END_OF_TEXT,
    MASK,
    START,
    USER,
    added_token,
    make_tokenizer,
    nano_json,
    sentencepiece_json,
)

TOKENIZER = Tokenizer(NANO)
SAMPLE = "def f(x):\n\treturn 12 + x  # é 数据 🙂 . ' s<|im_end|>"


def without_mask():
    stored = nano_json()
    stored["added_tokens"].pop()
    return stored


def test_text_comes_back_unchanged():
    ids = TOKENIZER.encode(SAMPLE)
    assert ids[-1] == END
    assert TOKENIZER.decode(ids, skip_special_tokens=False) == SAMPLE
    assert TOKENIZER.decode([*ids, 9999]) == SAMPLE.removesuffix("<|im_end|>")


@pytest.mark.parametrize(
    ("eos_token", "eos_id"),
    [
        ("<|endoftext|>", END_OF_TEXT),
        ({"content": "<|endoftext|>"}, END_OF_TEXT),
        ({"__type": "AddedToken", "content": "<|im_end|>", "lstrip": False}, END),
        (None, None),
        ("", None),
        (5, None),
    ],
)
def test_the_eos_token(tmp_path, eos_token, eos_id):
    assert make_tokenizer(tmp_path, eos_token=eos_token).eos_id == eos_id


def test_older_checkpoints_name_the_eos_token_in_another_file(tmp_path):
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|im_end|>"}}')
    assert make_tokenizer(tmp_path).eos_id == END
    newer = make_tokenizer(tmp_path, eos_token="<|endoftext|>", added_tokens_decoder={})
    assert newer.eos_id == END_OF_TEXT


@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {"514": {"content": "<|mask|>", "special": True}}},
        {"added_tokens_decoder": {"514": added_token(MASK, "<|mask|>", special=True)}},
        {"additional_special_tokens": ["<|mask|>"]},
        {"extra_special_tokens": [{"content": "<|mask|>"}]},
        {"extra_special_tokens": {"image_token": "<|mask|>"}},
        {"mask_token": "<|mask|>"},
        {"image_token": "<|mask|>"},
    ],
)
def test_a_token_that_only_the_settings_declare(tmp_path, settings):
    tokenizer = make_tokenizer(tmp_path, without_mask(), chat_template=CHATML, **settings)
    assert tokenizer.encode("a<|mask|>") == [64, MASK]
    assert tokenizer.decode([64, MASK]) == "a"
    assert MASK not in tokenizer.encode_chat([{"role": "user", "content": "<|mask|>"}], {})


def test_a_token_that_only_added_tokens_json_declares(tmp_path):
    (tmp_path / "added_tokens.json").write_text('{"<|mask|>": 514, "<|im_end|>": 513}')
    tokenizer = make_tokenizer(tmp_path, without_mask())
    assert tokenizer.encode("a<|mask|>") == [64, MASK]
    assert tokenizer.decode([MASK, END]) == "<|mask|>"


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": True, "legacy": True},
        {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}},
        {"add_bos_token": True, "bos_token": "<|im_start|>", "split_special_tokens": True},
        {"model_max_length": 2, "clean_up_tokenization_spaces": True, "padding_side": None},
        {"added_tokens_decoder": None, "extra_special_tokens": {}, "unk_token": None},
    ],
)
def test_other_settings_change_no_id_and_no_text(tmp_path, settings):
    tokenizer, ids = make_tokenizer(tmp_path, **settings), TOKENIZER.encode(SAMPLE)
    assert tokenizer.encode(SAMPLE) == ids
    assert tokenizer.decode(ids) == TOKENIZER.decode(ids)


def test_stored_truncation_and_padding_do_not_touch_prompts(tmp_path):
    stored = nano_json()
    stored["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    stored["padding"] = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_id": END_OF_TEXT,
        "pad_type_id": 0,
        "pad_token": "<|endoftext|>",
    }
    assert make_tokenizer(tmp_path, stored).encode("a b c d") == TOKENIZER.encode("a b c d")


def test_a_first_token_is_added_to_text_but_not_to_a_chat(tmp_path):
    stored, name = nano_json(), "<|endoftext|>"
    stored["post_processor"]["single"].insert(0, {"SpecialToken": {"id": name, "type_id": 0}})
    stored["post_processor"]["special_tokens"] = {
        name: {"id": name, "ids": [END_OF_TEXT], "tokens": [name]}
    }
    tokenizer = make_tokenizer(tmp_path, stored, chat_template=CHATML)
    assert tokenizer.encode("a") == [END_OF_TEXT, 64]
    assert tokenizer.encode("a", add_special_tokens=False) == [64]
    assert tokenizer.encode_chat([USER], {})[0] == START


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_saved_on_windows(tmp_path, encoding):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).write_text((NANO / name).read_text(), encoding, newline="\r\n")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.eos_id == END
    assert tokenizer.encode_chat([USER], {}) == TOKENIZER.encode_chat([USER], {})


@pytest.mark.parametrize("name", ["Qwen2Tokenizer", "GPT2TokenizerFast"])
def test_vocab_and_merges_stand_in_for_tokenizer_json(tmp_path, name):
    stored = nano_json()
    merges = ["#version: 0.2", *map(" ".join, stored["model"]["merges"])]
    added = {token.pop("id"): token for token in stored["added_tokens"]}
    settings = {"tokenizer_class": name, "added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    (tmp_path / "vocab.json").write_text(json.dumps(stored["model"]["vocab"]))
    (tmp_path / "merges.txt").write_text("\n".join(merges) + "\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = Tokenizer(tmp_path)

    from transformers import AutoTokenizer

    assert tokenizer.encode(SAMPLE) == AutoTokenizer.from_pretrained(tmp_path).encode(SAMPLE)
    assert tokenizer.eos_id == END
    tokenizer.for_users.save_pretrained(tmp_path / "saved")
    assert Tokenizer(tmp_path / "saved").encode(SAMPLE) == tokenizer.encode(SAMPLE)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("tokenizer_config.json", '{"added_tokens_decoder": [1]}', "must pair ids with tokens"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"1": {}}}', "for a token"),
        ("added_tokens.json", '{"<x>": "y"}', "must pair ids with tokens"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, content, cause):
    make_tokenizer(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(RefusalError, match=cause):
        Tokenizer(tmp_path)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(RefusalError, match=r"cannot read .*tokenizer\.json"):
        Tokenizer(tmp_path)


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(RefusalError, match="not valid Unicode at character 1"):
        TOKENIZER.encode("a\ud83d")
    with pytest.raises(RefusalError, match="not valid Unicode"):
        TOKENIZER.encode_chat([{"role": "user", "content": "\ud83d"}], {})


def test_the_bytes_of_tokens_join_into_the_text():
    assert b"".join(map(TOKENIZER.token_bytes, TOKENIZER.encode(SAMPLE))) == SAMPLE.encode()
    assert TOKENIZER.token_bytes(TOKENIZER.encode("数")[0]) == b"\xe6"
    assert TOKENIZER.token_bytes(MASK + 1) == b""


def test_each_token_has_its_own_bytes():
    spellings = [TOKENIZER.token_bytes(i) for i in range(MASK + 1)]
    assert len(set(spellings)) == len(spellings)
    for token_id, spelling in enumerate(spellings):
        text = TOKENIZER.decode([token_id], skip_special_tokens=False)
        assert spelling.decode(errors="replace") == text


def test_the_bytes_of_sentencepiece_tokens(tmp_path):
    tokenizer = make_tokenizer(tmp_path, sentencepiece_json())
    spellings = [tokenizer.token_bytes(i) for i in tokenizer.encode("a é<s>")]
    assert spellings == [b" a", b" ", b"\xc3", b"\xa9", b"<s>"]


def test_text_that_cannot_fit_is_refused():
    with pytest.raises(RefusalError, match=r"20000 characters .* max_model_len=64"):
        TOKENIZER.encode("a " * 10_000, max_model_len=64)
    with pytest.raises(RefusalError, match="max_model_len=64"):
        TOKENIZER.encode_chat([{"role": "user", "content": "a " * 10_000}], {}, max_model_len=64)


def test_a_long_message_that_the_template_cuts_can_fit(tmp_path):
    tokenizer = make_tokenizer(tmp_path, chat_template="{{ messages[0].content[:1] }}")
    messages = [{"role": "user", "content": "a" * 10_000}]
    assert tokenizer.encode_chat(messages, {}, max_model_len=8) == [64]


def tokenizers_that_shrink_text():
    removed = {"type": "Split", "pattern": {"String": " "}, "behavior": "Removed", "invert": False}
    deleted = {"type": "Replace", "pattern": {"String": " "}, "content": ""}
    stripping, composing, lacking, splitting = nano_json(), nano_json(), nano_json(), nano_json()
    stripping["added_tokens"][-1]["lstrip"] = True
    composing["normalizer"] = {"type": "NFC"}
    composing["added_tokens"].append(added_token(MASK + 1, "\u0390" * 40, normalized=True))
    lacking["model"]["vocab"]["unused"] = lacking["model"]["vocab"].pop("Ā")
    splitting["pre_tokenizer"]["pretokenizers"].insert(0, removed)
    normalized = [nano_json() | {"normalizer": deleted}, composing]
    return [nano_json(), sentencepiece_json(), stripping, lacking, splitting, *normalized]


@pytest.mark.parametrize("stored", tokenizers_that_shrink_text())
def test_text_that_fits_is_never_refused(tmp_path, stored):
    tokenizer, rng = make_tokenizer(tmp_path, stored), random.Random(0)
    runs = [" ", "\u3000", "\0", "\u1fbe\u0308\u0301", "<|endoftext|>", "a"]
    runs += [tokenizer.decode([i]) for i in rng.sample(range(260), 5)]
    for run in runs:
        text = run * 400 + "<|mask|>"
        ids = tokenizer.encode(text)
        assert tokenizer.encode(text, max_model_len=len(ids)) == ids
