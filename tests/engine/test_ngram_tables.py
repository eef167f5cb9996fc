"""Qwen4's n-gram table, which stays in the host's memory."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from dsa_jax import RefusalError
from dsa_jax.entrypoints import cli
from dsa_jax.models.layers.ngram_table import NgramTable, NgramTableSpec
from dsa_jax.models.loading.checkpoint import Checkpoint
from dsa_jax.models.registry import load_config
from tests.engine.test_trained_indexers import NGRAM, engine
from tests.support import assert_reproduces, changed_weights, expected, greedy

TABLE = "model.language_model.layers.1.ple.ple_embedding."
SHARDS = [f"{TABLE}ngram_embedding.shard_{i}.weight" for i in range(16)]


def table_of(folder):
    [table] = Checkpoint(folder, load_config(folder)).tables.values()
    return table


def test_each_head_hashes_its_n_gram_in_64_bits_and_stops_at_an_eos():
    spec = NgramTableSpec("", 3, (5, 7, 11, 13), 1, row_multiple=8, parts=3, eos_id=9)
    assert [shard.shape for shard in spec.shards] == [(14, 1), (14, 1), (12, 1)]
    a, b, c = multipliers = [3 << 40, (1 << 50) + 1, 12345678901234567]
    row_numbers = np.split(np.arange(40.0)[:, None], [14, 28])
    table = NgramTable(spec, row_numbers, np.array(multipliers))

    def rows(own, previous, earliest):
        two, three = own * a ^ previous * b, own * a ^ previous * b ^ earliest * c
        return [two % 5, 5 + two % 7, 12 + three % 11, 23 + three % 13]

    found = table.look_up(np.array([[4, 2, 6], [4, 9, 6], [9, 2, 6]], np.int32), np.float32)
    assert found.tolist() == [rows(4, 2, 6), rows(4, 9, 9), rows(9, 2, 6)]


@pytest.mark.slow
def test_transformers_tokens_after_an_eos_and_after_sleep():
    """The weights come back, and the table never leaves. It goes when its engine does."""
    llm, cases = engine(NGRAM), expected("variants")["ngrams"]["cases"]
    assert_reproduces(llm, cases, 16)
    with pytest.raises(RefusalError, match=r"shard_0\.weight is part of an n-gram table"):
        llm.update_weights({SHARDS[0]: np.zeros((256, 16), np.float32)})
    llm.sleep(level=2)
    tensors = safetensors.numpy.load_file(NGRAM / "model.safetensors")
    llm.update_weights({name: x for name, x in tensors.items() if not name.startswith(TABLE)})
    llm.wake_up()
    assert_reproduces(llm, cases, 16)
    table = weakref.ref(llm._engine.runner.models.target.blocks[1].ngrams.table())
    del llm
    gc.collect()
    assert table() is None


def test_a_table_in_fp8_is_scaled_and_needs_its_scale(tmp_path):
    def to_fp8(tensors):
        for name in SHARDS:
            tensors[name] = (tensors[name].astype(np.float32) * 64).astype(jnp.float8_e4m3fn)

    def with_scale(tensors):
        to_fp8(tensors)
        tensors[f"{TABLE}ngram_embedding.weight_scale"] = np.array([1 / 64], jnp.bfloat16)

    ngrams = np.random.default_rng(0).integers(515, size=(50, 3))
    tables = table_of(changed_weights(NGRAM, tmp_path / "scaled", with_scale)), table_of(NGRAM)
    assert tables[0].shards[0].itemsize == 1
    found, wanted = (table.look_up(ngrams, np.float32) for table in tables)
    np.testing.assert_allclose(found, wanted, rtol=2**-4, atol=2**-10 / 64)  # e4m3's rounding.
    with pytest.raises(RefusalError, match=r"no tensor .*weight_scale"):
        engine(changed_weights(NGRAM, tmp_path / "unscaled", to_fp8))


def test_a_jax_without_its_cpu_platform_is_refused():
    before, _ = jax.config.jax_platforms, jax.devices()  # The devices are found only once.
    jax.config.update("jax_platforms", "cuda")
    try:
        with pytest.raises(RefusalError, match="set JAX_PLATFORMS=cuda,cpu"):
            engine(NGRAM)
    finally:
        jax.config.update("jax_platforms", before)


@pytest.mark.slow
def test_a_converted_checkpoint_has_the_same_table(tmp_path):
    assert cli.run(["convert", f"--model={NGRAM}", f"--output={tmp_path / 'converted'}"]) == 0
    ngrams = np.random.default_rng(0).integers(515, size=(200, 3))
    found, wanted = (
        table_of(x).look_up(ngrams, np.float32) for x in (tmp_path / "converted", NGRAM)
    )
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.slow
def test_random_weights_have_a_table():
    [result] = engine(NGRAM, load_format="dummy").generate([[1, 2, 3]], greedy(2, logprobs=0))
    assert np.isfinite(result.outputs[0].cumulative_logprob)
