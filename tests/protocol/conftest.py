import json

import pytest

from dsa_jax.config import EngineConfig
from dsa_jax.engine.builder import build_engine
from tests.protocol.scripted import TEMPLATES
from tests.support import NANO, SMALL
from tests.text.checkpoints import make_tokenizer, nano_json


@pytest.fixture(scope="package")
def engine():
    return build_engine(EngineConfig(model=NANO, **SMALL))


def scripted_processor(folder, stored):
    """The processor of a model that never runs, with room for the published templates' prompts."""
    make_tokenizer(folder, stored, eos_token="<|im_end|>")
    config = json.loads((NANO / "config.json").read_text())
    config |= {"vocab_size": 528, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    settings = SMALL | {"max_model_len": 4096, "num_pages": 256, "random_weights": True}
    settings |= {"reasoning_parser": "qwen3", "chat_template": TEMPLATES["XML"]}
    return build_engine(EngineConfig(model=folder, **settings)).processor


@pytest.fixture(scope="package")
def tagged(tmp_path_factory):
    """Its tokenizer has a token for each tag, as Qwen's has."""
    return scripted_processor(tmp_path_factory.mktemp("tagged"), nano_json(tags=True))


@pytest.fixture(scope="package")
def untagged(tmp_path_factory):
    return scripted_processor(tmp_path_factory.mktemp("untagged"), nano_json())


@pytest.fixture(params=["tagged", "untagged"])
def processor(request):
    return request.getfixturevalue(request.param)
