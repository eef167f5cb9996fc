import pytest

from dsa_jax import SparseConfig
from tests.support import DATA

PLAN = SparseConfig(
    top_k=256,
    candidate_blocks=128,
    compress_ratio=2,
    roles=["dense", "source", "consumer", "reuse"],
)


def test_the_safe_plan():
    assert SparseConfig().layer_roles(4) == ("dense", "dense", "source", "source")


def test_a_saved_plan_loads(tmp_path):
    PLAN.save(tmp_path / "plan.json")
    assert SparseConfig.load(tmp_path / "plan.json") == PLAN
    assert [file.name for file in tmp_path.iterdir()] == ["plan.json"]
    with pytest.raises(ValueError, match="cannot write"):
        PLAN.save(tmp_path / "absent" / "plan.json")


def test_version_1_opens():
    assert SparseConfig.load(DATA / "plan-v1.json") == PLAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 2, "new": 1}', "newer dsa-jax"),
        ('{"format": "other"}', "format"),
        ('{"topk": 64}', "did you mean 'top_k'"),
        ('{"top_k": 64,}', "not valid JSON"),
        ('{"top_k": 64, "top_k": 32}', "'top_k' twice"),
    ],
)
def test_bad_files(tmp_path, text, cause):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=f"plan.json.*{cause}"):
        SparseConfig.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"top_k": 4097}, "top_k"),
        ({"top_k": 33, "compress_ratio": 2}, "even"),
        ({"compress_ratio": 4}, "compress_ratio"),
        ({"block_size": 16}, "block_size"),
        ({"query_tile": 16}, "tiles are not supported"),
        ({"roles": "dense"}, "must be a list"),
        ({"roles": ["sorce"]}, "did you mean 'source'"),
        ({"roles": ["dense", "reuse"]}, "layer 1 .* no source"),
        ({"roles": ["source", "consumer"], "candidate_blocks": 8}, "raise candidate_blocks"),
    ],
)
def test_bad_values(options, cause):
    with pytest.raises(ValueError, match=cause):
        SparseConfig(**options)
