"""Qwen3.5: DeltaNet layers and gated attention, in the same engine."""

import json
import math
import re

import jax
import numpy as np
import pytest
import safetensors.numpy

from dsa_jax import LLM, RefusalError, SparseConfig
from dsa_jax.entrypoints import cli
from dsa_jax.models.layers.cache import total_bytes
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.device_memory import DeviceMemory
from dsa_jax.runtime.footprint import footprint
from dsa_jax.runtime.memory import fit_memory
from dsa_jax.runtime.programs import gpu_options
from tests import hlo
from tests.cards import native
from tests.support import (
    DATA,
    ROOT,
    abstract_programs,
    assert_reproduces,
    assert_same,
    bucket_of,
    changed_config,
    changed_weights,
    expected,
    greedy,
    long_prompt,
    preemptions,
    prompt_logprobs,
    rounds_of,
    small_llm,
    traced_step,
)

HYBRID, DRAFT, CASES = DATA / "hybrid", DATA / "hybrid-domino", expected("hybrid")
LARGE = ROOT / "scripts" / "qwen3.6-27b-shape"
DFLASH2 = ROOT / "scripts" / "qwen3.8-27b-dflash2-shape"


def test_expected_tokens_alone_and_batched_chunked_and_preempted():
    llm = small_llm(HYBRID)
    for case in CASES:
        [first], [again] = (assert_reproduces(llm, [case], 4) for _ in range(2))
        assert first.num_cached_tokens == 0
        assert again.num_cached_tokens == max(len(case["prompt_ids"]) - 16, 0) // 32 * 32
    llm.reset_prefix_cache()
    assert_reproduces(llm, sorted(CASES, key=lambda case: -len(case["prompt_ids"])))
    assert preemptions(llm) > 0


@pytest.mark.slow
def test_cp_ranks_share_out_the_heads_and_resume_from_snapshots(devices):
    cp = 4  # Ranks then repeat the two key heads.
    devices(cp)
    llm = small_llm(HYBRID, mesh={"cp": cp}, max_num_batched_tokens=64, cp_layout="zigzag")
    first, again = (assert_reproduces(llm, CASES, 8) for _ in range(2))
    assert first[-1].num_cached_tokens < again[-1].num_cached_tokens
    memory = llm._engine.runner.caches[0].state.memory
    assert [shard.data.shape[2] for shard in memory.addressable_shards] == [2] * cp


def assert_as_if_alone(llm, prompts):
    """Returns how many tokens of each prompt were cached."""
    params, wanted = greedy(6, logprobs=0), []
    results = llm.generate(prompts, params)
    for prompt in prompts:
        wanted += small_llm(HYBRID).generate(prompt, params)
    assert_same(results, wanted)
    return [result.num_cached_tokens for result in results]


def test_a_second_turn_does_not_prefill_the_first_again():
    llm, text = small_llm(HYBRID), long_prompt(330, "hybrid")
    assert assert_as_if_alone(llm, [text[:150]]) == [0]  # Its snapshot is where a step ends.
    # As in Qwen's template, the tokens that opened the reply are not in the next turn.
    second = text[:145] + text[200:290]
    assert assert_as_if_alone(llm, [second]) == [128]
    assert assert_as_if_alone(llm, [second + text[:40]]) == [192]


def test_questions_on_one_text_share_its_state_from_the_third_on():
    """The second finds where they part, and the third waits a step for that snapshot."""
    llm, text = small_llm(HYBRID), long_prompt(330, "hybrid")
    prompts = [text[:70] + text[start : start + 50] for start in (100, 150, 200, 250)]
    assert assert_as_if_alone(llm, prompts) == [0, 0, 64, 64]


def test_snapshots_take_a_share_of_the_spare_memory():
    _, config = abstract_programs(LARGE, max_num_seqs=16, max_model_len=4096)
    config = config.with_limits(num_pages=64, num_snapshots=0)
    needs = footprint(config)
    least, state = needs.fixed + 64 * needs.page, needs.states // 16
    for spare, count in ((3, 0), (4, 1), (23, 5), (400, 16)):
        memory = DeviceMemory("a card", least + spare * state)
        [fitted] = fit_memory([config], [memory], given=())
        assert fitted.limits.num_snapshots == count
        assert fitted.limits.enable_prefix_caching == (count > 0)
        assert footprint(fitted).states == (16 + count) * state


@pytest.mark.parametrize(("tp", "pool"), [(1, 0), pytest.param(2, 16, marks=pytest.mark.slow)])
def test_every_round_is_the_references(devices, tp, pool):
    devices(tp)
    llm = small_llm(HYBRID, draft=DRAFT, draft_pool_size=pool, mesh={"tp": tp}, num_pages=64)
    wanted = [case["rounds"][f"domino/pool={pool}"] for case in CASES]
    assert rounds_of(llm, CASES)[1] == wanted
    [result], rounds = rounds_of(llm, CASES[-1:])  # From a snapshot, in a seat that has been used.
    assert rounds == wanted[-1:] and result.num_cached_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [({"tp": 2}, {"dp": 2}), ({"cp": 4}, {"cp": 2})],  # At cp=4, ranks repeat the two key heads.
    ids=str,
)
def test_the_state_moves_in_a_handoff(devices, prefill, decode):
    devices(math.prod(prefill.values()) + math.prod(decode.values()))
    options = {"prefill_mesh": prefill, "mesh": decode, "prefill_page_size": 64, "num_pages": 64}
    results = assert_reproduces(small_llm(HYBRID, draft=DRAFT, **options), CASES)
    wanted = [[r["accepted"] for r in case["rounds"]["domino/pool=0"]] for case in CASES]
    assert [result.metrics.accepted for result in results] == wanted


@pytest.mark.slow
def test_its_attention_layer_can_be_sparse():
    prompt, params = long_prompt(400, "hybrid"), greedy(20, logprobs=0, prompt_logprobs=0)
    llm = small_llm(
        HYBRID, sparse=SparseConfig(top_k=160, tile_top_k=176, roles=["source"] * 4), num_pages=64
    )
    [dense], sparse = (x.generate(prompt, params) for x in (small_llm(HYBRID, num_pages=64), llm))
    change = np.abs(prompt_logprobs(sparse[0]) - prompt_logprobs(dense))
    assert change[:160].max() < 1e-4 and change[176:].max() > 1e-2 and change.mean() < 0.1
    [again] = llm.generate(prompt, greedy(20))
    assert again.num_cached_tokens == 256  # Its tail starts at 272.
    assert again.outputs[0].token_ids == sparse[0].outputs[0].token_ids


@pytest.mark.slow
def test_bfloat16_is_close_with_and_without_a_draft():
    for options in ({}, {"draft": DRAFT}):
        results = small_llm(HYBRID, dtype="bfloat16", **options).generate(
            [c["prompt"] for c in CASES], greedy(logprobs=0)
        )
        errors = []
        for result, case in zip(results, CASES, strict=True):
            [output] = result.outputs
            for row, token, wanted, logprob in zip(
                output.logprobs,
                output.token_ids,
                case["greedy_ids"],
                case["greedy_logprobs"],
                strict=True,
            ):
                if token != wanted:
                    break
                errors.append(abs(row[token].logprob - logprob))
        assert len(errors) > 100 and max(errors) < 0.25 and np.mean(errors) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["mosaic", "triton"])
def test_the_kernels_prefill_in_steps_beside_others_and_from_a_snapshot(implementation):
    llm = small_llm(HYBRID, dtype="bfloat16", implementation=native(implementation), num_pages=64)
    exact, text, params = small_llm(HYBRID), long_prompt(330, "hybrid"), greedy(1, logprobs=5)
    prompts = [text[:70] + text[start : start + 50] for start in range(100, 280, 12)] + [text]
    results = llm.generate(prompts, params)
    assert [x.num_cached_tokens for x in results].count(64) >= 10
    errors = []
    for result, wanted in zip(results, exact.generate(prompts, params), strict=True):
        [ours], [right] = (x.outputs[0].logprobs for x in (result, wanted))
        [best] = wanted.outputs[0].token_ids
        errors.append(abs(ours[best].logprob - right[best].logprob))
    assert max(errors) < 0.25 and np.mean(errors) < 0.03


@pytest.mark.gpu
def test_decoding_with_rows_pending_agrees_with_a_prefill_of_the_same_tokens(tmp_path):
    """Each DeltaNet channel stands four times, for `delta_step`'s kernel. States lie in pages."""

    def widen(tensors):
        for name, x in list(tensors.items()):
            if re.search(r"linear_attn\.(in_proj_qkv|in_proj_z|conv1d|norm)\.", name):
                tensors[name] = x.repeat(4, axis=0)
            elif "linear_attn.out_proj" in name:
                tensors[name] = (x.repeat(4, axis=1) / 4).astype(x.dtype)

    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    llm = small_llm(
        changed_weights(HYBRID, tmp_path, widen), hf_overrides=sizes, dtype="bfloat16",
        implementation=native("mosaic"), page_size=512, num_pages=None, max_num_seqs=2,
    )  # fmt: skip
    assert llm._engine.runner.config.limits.state_pages
    # Three requests take turns in two seats, and each leaves other rows pending.
    prompts, counts, errors = [long_prompt(size, "hybrid") for size in (40, 41, 7)], (7, 14, 12), []
    for result in llm.generate(prompts, [greedy(count, logprobs=0) for count in counts]):
        [output] = result.outputs
        tokens = result.prompt_token_ids + output.token_ids
        [again] = llm.generate([tokens], greedy(1, prompt_logprobs=0))
        decoded = [x[y].logprob for x, y in zip(output.logprobs, output.token_ids, strict=True)]
        errors += list(abs(decoded - prompt_logprobs(again)[-len(decoded) :]))
    assert max(errors) < 0.25 and np.mean(errors) < 0.03


@pytest.mark.slow
def test_a_prefill_of_the_27b_shape_lowers_to_the_kernels_on_a_mesh(assume_h100, devices):
    devices(4)
    options = {"mesh": {"cp": 2, "tp": 2}, "hf_overrides": {"num_hidden_layers": 4}}
    step = traced_step(LARGE, "prefill", 0, 1024, num_pages=32, **options)
    text = step.lower(lowering_platforms=("cuda",)).as_text()
    assert "dsa_delta_coupling" in text and "dsa_delta_chunks" in text


def test_the_multimodal_layout_loads_and_converts(tmp_path):
    folder, text = (
        changed_config(HYBRID, tmp_path / "vl"),
        json.loads((HYBRID / "config.json").read_text()),
    )
    del text["layer_types"], text["partial_rotary_factor"]
    text["rope_parameters"] |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    config = {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "vision_config": {},
    }
    (folder / "config.json").write_text(
        json.dumps(config | {"text_config": text | {"full_attention_interval": 4}})
    )
    stored = safetensors.numpy.load_file(HYBRID / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model."): x for name, x in stored.items()}
    extra = dict.fromkeys(
        ["model.visual.pos_embed.weight", "mtp.fc.weight"], np.zeros((2, 2), "f4")
    )
    safetensors.numpy.save_file(tensors | extra, folder / "model.safetensors")
    assert cli.run(["convert", f"--model={folder}", f"--output={tmp_path / 'new'}"]) == 0
    for model in (folder, tmp_path / "new"):
        assert_reproduces(small_llm(model), CASES[:2])


def test_what_it_cannot_do_is_said(tmp_path):
    llm = small_llm(HYBRID)
    image = [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]
    for attempt, cause in (
        (lambda: llm.chat(image), "images"),
        (llm.calibrate, "no roles to calibrate.*this model has 1$"),
        (lambda: small_llm(HYBRID, mesh={"tp": 4}), "tp can be 1 or 2"),
        (lambda: LLM(changed_config(HYBRID, tmp_path, model_type="nemotron_h")), "nemotron_h"),
    ):
        with pytest.raises(RefusalError, match=cause):
            attempt()


def test_the_27b_shape_keeps_under_two_copies_of_a_state():
    drafts = None, LARGE.with_name("qwen3.6-27b-domino-shape")
    configs = (abstract_programs(LARGE, draft=draft)[1] for draft in drafts)
    plain, with_rounds = (total_bytes(config.cache_shapes(0, 1)) for config in configs)
    assert 48 * 48 * 128 * 128 * 4 < plain < with_rounds < 2 * plain


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
@pytest.mark.parametrize("kind", ["prefill", "decode"])
def test_no_step_holds_a_temporary_for_each_layer(implementation, kind):
    """Such as a transposed copy of its states, or a buffer for its outputs."""

    def temporaries(layers):
        programs, config = abstract_programs(
            LARGE, implementation=native(implementation), max_num_seqs=64, num_pages=200,
            hf_overrides={"num_hidden_layers": layers},
        )  # fmt: skip
        key = bucket_of(config, kind, *((0, 4096) if kind == "prefill" else (64, 1)))
        compiled = programs.trace(key).lower().compile(gpu_options(key))
        return compiled.memory_analysis().temp_size_in_bytes

    one_layers_outputs = 4096 * 48 * 128 * 4  # Its states are twice that.
    # From two periods on, since one alone needs no loop.
    assert temporaries(24) < temporaries(8) + one_layers_outputs


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["mtp", DFLASH2], ids=["mtp", "dflash2"])
def test_a_round_copies_no_part_of_the_cache(draft):
    """XLA would, to read a seat's old rows after it has written the new ones."""
    options = {"draft": draft, "random_weights": True, "quantization": "fp8", "sparse": True}
    programs, _ = abstract_programs(LARGE, DeviceMemory.of_card(80 << 30), **options)
    key = Bucket(1, round_rows=8)
    compiled = programs.trace(key).lower().compile(gpu_options(key))
    copied = {x.shapes[0] for x in hlo.instructions(compiled) if x.opcode == "copy"}
    assert not copied & {x.shape for x in jax.tree.leaves(programs.cache_shapes)}


def test_decay_rates_keep_their_float32_values_in_a_bfloat16_model(tmp_path):
    def nudge(tensors):
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = tensors[name].astype(np.float32) * 1.0019  # Under half a bfloat16 step.

    models = HYBRID, changed_weights(HYBRID, tmp_path, nudge)
    prompt, params = CASES[0]["prompt"], greedy(1, prompt_logprobs=0)
    [before], [after] = (small_llm(x, dtype="bfloat16").generate(prompt, params) for x in models)
    assert (prompt_logprobs(before) != prompt_logprobs(after)).any()


def test_the_output_gates_activation_follows_the_config(tmp_path):
    def with_gate(name):
        return small_llm(changed_config(HYBRID, tmp_path / name, output_gate_type=name))

    assert_reproduces(with_gate("swish"), CASES[:1])
    results = with_gate("sigmoid").generate(CASES[0]["prompt"], greedy())
    assert results[0].outputs[0].token_ids != CASES[0]["greedy_ids"]
    with pytest.raises(RefusalError, match="output_gate_type='gelu'"):
        with_gate("gelu")


def test_a_plan_that_leaves_every_layer_dense_is_pointed_out():
    with pytest.warns(UserWarning, match="none of this model's attention layers"):
        small_llm(HYBRID, sparse=SparseConfig(top_k=160))
