"""What the hashes in a row's id tell apart, and that stored ones keep matching."""

import hashlib
import json

import numpy as np
import pytest

from dsa_jax.entrypoints import cli
from dsa_jax.entrypoints.batch.lines import parse_line
from dsa_jax.entrypoints.batch.settings_digest import architecture
from dsa_jax.models.loading import fingerprint
from dsa_jax.models.loading.checkpoint import Checkpoint
from dsa_jax.models.registry import load_config
from tests.support import DATA, NANO

HI = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]


def digest(**body):
    return parse_line(1, json.dumps(body)).digest()


def with_order(names):
    """Bodies in which the order of these keys shows in the prompt or in the answer."""
    keys = dict.fromkeys(names, True)
    schema = {"properties": keys}
    call = {"type": "function", "function": {"name": "f", "arguments": keys}}
    return [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"structured_outputs": {"json": schema}},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]},
        {"chat_template_kwargs": {"documents": [keys]}},
        {"messages": [*HI, {"role": "assistant", "tool_calls": [call]}]},
    ]


@pytest.mark.parametrize(
    ("one", "other"), list(zip(with_order("ab"), with_order("ba"), strict=True))
)
def test_an_order_of_keys_that_changes_the_answer_is_an_edit(one, other):
    assert digest(**{"messages": HI} | one) != digest(**{"messages": HI} | other)


@pytest.mark.parametrize("field", [{"min_tokens": 0}, {"response_format": {"type": "text"}}])
def test_switching_off_a_default_is_an_edit(field):
    assert digest(messages=HI, **field) != digest(messages=HI)


def test_the_order_of_a_bodys_and_a_messages_own_keys_is_no_edit():
    reordered = [{"content": [{"text": "Hi", "type": "text"}], "role": "user"}]
    assert digest(messages=HI, n=2) == digest(n=2, messages=reordered)


class Tensors:
    """Stands in for a checkpoint."""

    def __init__(self, tensors):
        self.tensors, self.shapes = tensors, {name: x.shape for name, x in tensors.items()}

    def sample(self, name, index):
        return self.tensors[name][index]


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("model.embed_tokens.weight", np.s_[4999, 7]),
        ("lm_head.weight", np.s_[1234, 299]),
        ("model.layers.0.mlp.up_proj.weight", np.s_[:, 299]),
        ("model.layers.0.mlp.up_proj.weight", np.s_[-1]),
        *(("model.layers.0.mlp.up_proj.weight", np.s_[i : i + 50]) for i in (4, 2500, 4900)),
    ],
)
def test_the_weights_are_sampled_all_through(name, part):
    checkpoint = Tensors({name: np.zeros((5001, 300), np.float16)})
    before = fingerprint.deep_fingerprint(checkpoint)
    checkpoint.tensors[name][part] = 1
    assert fingerprint.deep_fingerprint(checkpoint) != before


def test_a_converted_checkpoint_has_the_fingerprint_of_its_source(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_DEEP_VALUES", 64)  # So that these tensors count as large.
    assert cli.run(["convert", f"--model={NANO}", f"--output={tmp_path}"]) == 0
    source, converted = (Checkpoint(folder, load_config(folder)) for folder in (NANO, tmp_path))
    assert fingerprint.deep_fingerprint(source) == fingerprint.deep_fingerprint(converted)
    assert fingerprint.tokenizer_fingerprint(NANO) == fingerprint.tokenizer_fingerprint(tmp_path)


# Stored outputs depend on these. If a spec's field is renamed, `architecture` must keep its key.
ARCHITECTURES = {
    "nano": "40e93cd111f4",
    "nano-moe-fp8": "ddd0acf2b470",
    "hybrid-moe": "a6bc55f58074",
    "qsa-ngram": "da81523fb1c5",
    "dsa": "a65904937f39",
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_family_keeps_the_description_that_outputs_store(name):
    described = json.dumps(architecture(load_config(DATA / name)))
    assert hashlib.sha256(described.encode()).hexdigest()[:12] == ARCHITECTURES[name]
