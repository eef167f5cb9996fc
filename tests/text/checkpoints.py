"""Copies of nano's tokenizer files, with changes."""

import json

from dsa_jax.text.tokenizer import Tokenizer
from tests.support import NANO

END_OF_TEXT, START, END, MASK = 511, 512, 513, 514
USER = {"role": "user", "content": "Hi"}
CHATML = (NANO / "chat_template.jinja").read_text()
# Qwen has these as added tokens that are not special.
TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
TAG_IDS = {tag: token_id for token_id, tag in enumerate(TAGS, MASK + 1)}


def added_token(token_id, content, **flags):
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": token_id, "content": content, **unset, **flags}


def nano_json(tags=False):
    stored = json.loads((NANO / "tokenizer.json").read_text())
    if tags:
        stored["added_tokens"] += [added_token(i, tag) for tag, i in TAG_IDS.items()]
    return stored


def sentencepiece_json():
    """A tokenizer like Llama 2's: it marks spaces, drops the first, and falls back on bytes."""
    pieces = ["<unk>", "<s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{i:02X}>" for i in range(256))]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "added_tokens": [added_token(1, "<s>", special=True)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": ["▁ a", "▁ b"],
        },
    }


def make_tokenizer(folder, stored=None, **settings):
    """Writes `stored`, or else nano's, as tokenizer.json and `settings` as its config."""
    (folder / "tokenizer.json").write_text(json.dumps(stored or nano_json()))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder)


def prompt_of(tokenizer, messages, **kwargs):
    return tokenizer.decode(tokenizer.encode_chat(messages, kwargs), skip_special_tokens=False)
