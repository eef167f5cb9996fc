"""Sizing, on devices whose memory is pretended."""

import dataclasses
import json
import re
import types

import jax
import pytest

from dsa_jax import LLM, RefusalError
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints import cli
from dsa_jax.runtime import device_memory
from dsa_jax.runtime.allocator_gaps import GAP_BYTES, leave_gaps
from dsa_jax.runtime.device_memory import DeviceMemory, free_bytes, out_of_memory_advice
from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.limits import STATES_TO_ADMIT
from dsa_jax.runtime.memory import fit_memory
from dsa_jax.runtime.runner_config import resolve
from tests.support import NANO, QWEN3_8B, published

GIB, FP8_CACHE = 1 << 30, {"kv_cache_dtype": "fp8"}
QWEN3_27B = QWEN3_8B.with_name("qwen3.6-27b-shape")
DRAFT_8B = QWEN3_8B.with_name("qwen3-8b-domino-shape")
DRAFT_27B = QWEN3_8B.with_name("qwen3.6-27b-domino-shape")


@pytest.fixture(autouse=True)
def jax_has_its_default_share(monkeypatch):
    for name in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)


def gpu(stats):
    return types.SimpleNamespace(platform="gpu", device_kind="A GPU", memory_stats=lambda: stats)


def fit(model, free_gib, lengthens=True, **keywords):
    """On a GPU of which JAX has taken its default share."""
    settings = EngineConfig(model=model, **keywords)
    configs = resolve(settings)
    card = gpu({"bytes_limit": int(free_gib * GIB), "bytes_in_use": 0})
    memory = DeviceMemory.of([card], host_cache_gib=settings.host_cache_gib)
    fitted = fit_memory(configs, [memory] * len(configs), settings.given, lengthens)
    for config in fitted:
        needs = footprint(config)
        assert needs.fixed + config.limits.num_pages * needs.page <= memory.free
    return [config.limits for config in fitted]


@pytest.mark.parametrize(
    ("model", "free_gib", "draft"),
    [
        (QWEN3_27B, 59.4, None),
        (QWEN3_27B, 73, DRAFT_27B),
        (QWEN3_8B, 21.7, None),
        (QWEN3_8B, 29.6, DRAFT_8B),
    ],
)
def test_batches_shrink_before_the_context_does(model, free_gib, draft):
    [limits] = fit(model, free_gib, draft=draft)
    assert 32768 <= limits.max_model_len <= limits.num_pages * limits.page_size
    assert limits.max_num_seqs >= 16 and limits.max_num_batched_tokens >= 1024


@pytest.mark.parametrize(
    ("model", "free_gib", "options", "least", "most"),
    [
        (QWEN3_8B, 72, {}, 40960, 40960),
        (QWEN3_8B, 22.5, {}, 33792, 39936),
        (QWEN3_8B, 72, {"num_pages": 550}, 34816, 34816),
        (QWEN3_27B, 72, {"max_num_seqs": 1}, 262144, 262144),
        (QWEN3_27B, 64, {"host_cache_gib": 2}, 65536, 200000),
        (QWEN3_27B, 64, {"mesh": {"tp": 2}, "prefill_mesh": {}}, 65536, 200000),
    ],
)
def test_the_default_length_is_the_models_in_memory_that_no_other_size_needs(
    model, free_gib, options, least, most
):
    fitted = fit(model, free_gib, **options)
    for own, modest in zip(fitted, fit(model, free_gib, False, **options), strict=True):
        assert least <= own.max_model_len == fitted[0].max_model_len <= most
        assert own.num_pages >= own.table_width + STATES_TO_ADMIT * own.state_pages
        assert dataclasses.replace(own, max_model_len=32768, num_pages=modest.num_pages) == modest


def test_a_length_beyond_the_models_is_refused_with_the_yarn_setting_that_works():
    with pytest.raises(RefusalError, match="--rope-scaling") as refusal:
        fit(QWEN3_8B, 72, max_model_len=131072)
    yarn = json.loads(str(refusal.value).partition("rope_scaling=")[2])
    assert yarn == {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert fit(QWEN3_8B, 72, rope_scaling=yarn)[0].max_model_len == 131072
    with pytest.raises(RefusalError, match="factor in rope_scaling to 5"):
        fit(QWEN3_8B, 72, rope_scaling=yarn, max_model_len=131073)


def test_a_cpu_keeps_a_modest_length():
    memory = DeviceMemory("cpu", 500 * GIB, host_devices=1)
    [config] = fit_memory(resolve(EngineConfig(model=QWEN3_27B)), [memory], given=())
    assert config.limits.max_model_len == 32768


def test_the_published_27b_fits_jaxs_default_share_of_an_h100():
    [limits] = fit(published("Qwen3.6-27B"), 59.4)
    assert limits.max_model_len >= 32768 and limits.max_num_seqs >= 16


@pytest.mark.parametrize(
    ("free_gib", "options", "sequences"),
    [
        (72, {}, 384),
        (44, {}, 256),
        (72, {"max_num_seqs": 256}, 256),
        (72, {"num_pages": 1000}, 256),
        (72, {"draft": DRAFT_8B}, 256),
    ],
)
def test_where_all_fits_a_large_cache_gets_more_seats(free_gib, options, sequences):
    [limits] = fit(QWEN3_8B, free_gib, **options)
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (sequences, 8192)


def test_the_context_shrinks_last_and_alike_on_both_meshes():
    [limits] = fit(QWEN3_8B, 17.7)
    assert 4096 < limits.max_model_len < 8192
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (16, 1024)
    decode, prefill = fit(QWEN3_8B, 18.5, mesh={"tp": 2}, prefill_mesh={})
    assert decode.max_model_len == prefill.max_model_len < 32768


def test_sizes_that_were_given_stay():
    [limits] = fit(QWEN3_8B, 21.7, max_num_seqs=256, max_num_batched_tokens=8192)
    assert (limits.max_num_seqs, limits.max_num_batched_tokens) == (256, 8192)
    assert limits.max_model_len < 32768


@pytest.mark.parametrize(
    ("free_gib", "keywords", "cure"),
    [
        (17.7, {"max_model_len": 32768}, "set XLA_PYTHON_CLIENT_MEM_FRACTION=0.92"),
        (17.7, {"max_model_len": 40960}, r"lower (max_model_len) to (\d+)"),
        (30, {"num_pages": 9999}, r"lower (num_pages) to (\d+)"),
        (30, {"max_num_batched_tokens": 1 << 20}, r"lower (max_num_batched_tokens) to (\d+)"),
        (10, {}, "quantize its weights with --quantization int4"),
        (6, {}, "spread it over more devices with tp=4"),
        (0.5, {}, "use a smaller model"),
    ],
)
def test_a_refusal_names_one_change_that_works(free_gib, keywords, cure):
    with pytest.raises(RefusalError, match=f"does not fit.*To make it fit, {cure}") as refusal:
        fit(QWEN3_8B, free_gib, **keywords)
    if change := re.search(cure, str(refusal.value)).groups():
        fit(QWEN3_8B, free_gib, **keywords | {change[0]: int(change[1])})


def test_a_model_too_large_is_refused_before_any_weight_is_made(monkeypatch):
    monkeypatch.setattr(device_memory, "free_bytes", lambda device: 8 * GIB)
    with pytest.raises(RefusalError, match=r"8.0 GiB free.*15.3 GiB for weights"):
        LLM(QWEN3_8B, random_weights=True)


def test_an_engine_says_what_it_shrank(monkeypatch):
    monkeypatch.setattr(device_memory, "free_bytes", lambda device: 30 << 20)
    with pytest.warns(UserWarning, match=r"max_num_batched_tokens is [\d,]+ \(not 8,192\)"):
        LLM(NANO)


def test_info_answers_for_a_card_that_is_not_here(capsys):
    with pytest.warns(UserWarning, match="to fit in 21.6 GiB"):
        assert cli.run(["info", f"--model={QWEN3_8B}", "--device-memory=23.5GiB"]) == 0
    assert "max_model_len 32,768" in capsys.readouterr().out


def test_info_counts_the_conversations_that_a_config_file_has_room_for(capsys, tmp_path):
    path = tmp_path / "engine.toml"
    path.write_text(f'model = "{QWEN3_8B}"\nnum_pages = 1000\nhost_cache_gib = 2\n')
    flags = f"--config={path}", "--device-memory=80GiB", f"--draft={DRAFT_8B}"
    assert cli.run(["info", *flags, "--conversation-tokens=6400"]) == 0
    out = capsys.readouterr().out
    assert "of 6,400 tokens, 10 can run at once, and 11 stay cached" in out
    assert "a draft's round of 16 rows fills the kernel" in out


def test_the_27b_in_fp8_gets_one_pool_for_long_requests_or_many_short_ones():
    [limits] = fit(QWEN3_27B.with_name("qwen3.6-27b-fp8-shape"), 0.92 * 79.18)
    assert limits.state_pages == 36 and limits.max_num_seqs >= 200
    assert limits.num_pages >= 5 * (limits.pages_for(124_000) + limits.state_pages)
    assert limits.num_pages >= 200 * (limits.pages_for(768) + limits.state_pages)


def test_seats_that_a_draft_leaves_no_pages_for_become_pages():
    model, options = (
        QWEN3_27B.with_name("qwen3.6-27b-fp8-shape"),
        {"draft": "lookup", "sparse": True},
    )
    [chosen], [given] = (fit(model, 72.8, **options, **x) for x in ({}, {"max_num_seqs": 256}))
    assert chosen.max_num_seqs == 192 and chosen.num_pages > 1.08 * given.num_pages
    assert 128 < chosen.num_pages // (chosen.state_pages + 3) < chosen.max_num_seqs


@pytest.mark.parametrize("options", [{"num_pages": 2048}, {"page_size": 16, "mesh": {"tp": 4}}])
def test_states_keep_their_own_memory_if_pages_are_counted_or_too_small(options):
    model = published("Qwen3.6-35B-A3B")
    assert (
        fit(model, 140)[0].state_pages and not fit(model, 140, **options | FP8_CACHE)[0].state_pages
    )


def test_only_pages_that_nobody_asked_for_make_room_for_the_gaps():
    [config] = resolve(EngineConfig(model=QWEN3_8B))
    needs = footprint(config)
    most = needs.pages_within(40 * GIB)
    assert fit(QWEN3_8B, 40)[0].num_pages == needs.pages_within(40 * GIB - GAP_BYTES) < most
    assert fit(QWEN3_8B, 40, num_pages=most)[0].num_pages == most


def test_a_gpu_has_what_is_left_of_jaxs_share():
    assert free_bytes(gpu({"bytes_limit": 100, "bytes_in_use": 30})) == 70
    with pytest.raises(RefusalError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        free_bytes(gpu(None))


def test_a_full_card_is_not_cured_by_a_larger_pool():
    pool, card = (
        out_of_memory_advice(gpu({}), Exception(f"RESOURCE_EXHAUSTED: {cause}"), 24)
        for cause in ("Out of memory", "CUDA_ERROR_OUT_OF_MEMORY")
    )
    assert "num_pages (now 24)" in pool and "0.92" in pool
    assert "other processes" in card and "num_pages" not in card and "0.92" not in card


def test_a_pool_whose_free_memory_is_scattered_says_so():
    stats = {"bytes_limit": 70 * GIB, "bytes_in_use": 20 * GIB, "largest_free_block_bytes": 9 * GIB}
    advice = out_of_memory_advice(gpu(stats), Exception("RESOURCE_EXHAUSTED"), 24)
    assert "50.0 GiB free" in advice and "runs of at most 9.0 GiB" in advice


def test_each_gap_is_freed_and_followed_by_a_separator_that_is_kept(monkeypatch):
    made, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, _: made.append(put(x)) or made[-1])
    assert not leave_gaps(gpu({"bytes_limit": 2 * GAP_BYTES, "bytes_in_use": 1})) and not made
    separators = leave_gaps(gpu({"bytes_limit": 2 * GAP_BYTES, "bytes_in_use": 0}))
    assert list(map(id, separators)) == list(map(id, made[1::2]))
    assert [x.is_deleted() for x in made] == [True, False] * len(separators)
    assert sum(x.nbytes for x in made) == GAP_BYTES
