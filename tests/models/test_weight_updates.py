"""No update leaves an engine that answers with other weights than the trainer's."""

import jax.numpy as jnp
import pytest
import safetensors.numpy

from dsa_jax import RefusalError
from tests.support import DATA, NANO, expected, greedy, small_llm, token_ids

CASE = expected("nano")[0]
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
TENSORS = safetensors.numpy.load_file(NANO / "model.safetensors")
SAME = TENSORS[EMBEDDING]
OTHER = SAME.copy()
OTHER[-1, -1] += 1


def assert_is_nano(llm):
    assert token_ids(llm.generate(CASE["prompt"], greedy(4))) == [CASE["greedy_ids"][:4]]


@pytest.fixture(scope="module")
def llm():
    return small_llm()


@pytest.mark.parametrize(
    "update",
    [{HEAD: OTHER}, {HEAD: SAME, EMBEDDING: OTHER}, {NORM: 0 * TENSORS[NORM], HEAD: OTHER}],
)
def test_a_tied_head_that_differs_is_refused_and_nothing_changes(llm, update):
    with pytest.raises(RefusalError, match=r"lm_head\.weight differs .* is tied"):
        llm.update_weights(update)
    assert_is_nano(llm)


@pytest.mark.parametrize("order", [list, reversed])
def test_an_iterators_tied_head_is_checked_wherever_it_comes(llm, order):
    with pytest.raises(RefusalError, match=r"is tied.*incomplete"):
        llm.update_weights(iter(order([(HEAD, OTHER), (EMBEDDING, SAME)])))
    llm.update_weights(iter(order([(HEAD, jnp.array(SAME, jnp.float32)), (EMBEDDING, SAME)])))
    assert_is_nano(llm)


def test_a_tied_head_is_compared_on_every_rank(devices):
    devices(2)
    llm = small_llm(mesh={"tp": 2})
    llm.update_weights({HEAD: SAME})
    with pytest.raises(RefusalError, match="is tied"):
        llm.update_weights({HEAD: OTHER})


def test_dummy_weights_must_all_be_replaced_before_a_request():
    llm = small_llm(load_format="dummy")
    llm.update_weights({name: x for name, x in TENSORS.items() if name != NORM})
    with pytest.raises(RefusalError, match=f"incomplete.* 1 tensors .*{NORM}"):
        llm.generate(CASE["prompt"], greedy(4))
    for _ in ("the last tensor", "and from then on any subset"):
        llm.update_weights({NORM: TENSORS[NORM]})
        assert_is_nano(llm)


def test_dummy_weights_with_a_table_that_no_update_can_replace_are_refused():
    with pytest.raises(RefusalError, match="would stay random"):
        small_llm(DATA / "qsa-ngram", load_format="dummy", page_size=32).update_weights({})
