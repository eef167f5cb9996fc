"""Engines whose weights stay in FP8."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.common.dispatch import choose_backend
from tests import hlo
from tests.cards import need_fp8, need_triton
from tests.fp8 import PROJECTIONS, QWEN, compressed_tensors, quantized, quantized_checkpoint
from tests.support import (
    DATA,
    NANO,
    QWEN3_8B,
    assert_reproduces,
    assert_same,
    changed_config,
    changed_weights,
    expected,
    greedy,
    output_logprobs,
    prompt_logprobs,
    small_llm,
    traced_step,
)

NANO_FP8, CASES = DATA / "nano-fp8", expected("nano-fp8")


def holds_fp8(module):
    return any(x.dtype == FP8 for x in jax.tree.leaves(module))


@pytest.mark.slow
def test_expected_tokens_with_an_fp8_draft_and_a_handoff_between_different_cuts(devices, tmp_path):
    devices(5)
    draft = quantized_checkpoint(DATA / "nano-domino", tmp_path, QWEN, "_scale_inv", (128, 128))
    llm = small_llm(NANO_FP8, draft=draft, mesh={"tp": 4}, prefill_mesh={"tp": 1})
    models = llm._engine.runner.models
    assert holds_fp8(models.target) and holds_fp8(models.draft)
    results = assert_reproduces(llm, CASES[:1])
    assert sum(results[0].metrics.accepted) > 0


def test_a_hybrid_that_is_quantized_as_it_loads_equals_its_rounded_weights(devices, tmp_path):
    def round_projections(tensors):
        for name in [name for name in tensors if name.endswith(PROJECTIONS)]:
            tensors[name] = quantized(tensors[name], (128, 128))[2]

    devices(2)
    rounded = small_llm(changed_weights(DATA / "hybrid", tmp_path, round_projections))
    llm = small_llm(DATA / "hybrid", quantization="fp8", mesh={"tp": 2})
    assert holds_fp8(llm._engine.runner.models.target.blocks[0].mixer.inputs)
    prompt = CASES[0]["prompt"]
    assert_same(*(x.generate(prompt, greedy(1, logprobs=0)) for x in (llm, rounded)))


@pytest.mark.parametrize(
    ("rows", "card_has_fp8", "weight_only", "is_w8a8"),
    [
        (32, True, False, False),
        (40, True, False, True),
        (80, False, False, False),
        (72, True, True, False),
    ],
)
def test_activations_are_rounded_only_for_many_rows_where_card_and_checkpoint_allow(
    monkeypatch, tmp_path, rows, card_has_fp8, weight_only, is_w8a8
):
    need_fp8()
    monkeypatch.setattr("dsa_jax.models.formats.fp8.has_fp8", lambda: card_has_fp8)
    settings = compressed_tensors("channel")
    if weight_only:
        settings["config_groups"]["group_0"]["input_activations"] = None
    model = quantized_checkpoint(NANO, tmp_path, settings, "_scale", (1, 1000))
    target = small_llm(model)._engine.runner.models.target
    [matrix] = target.blocks[0].mixer.output.matrices.get_value()
    matrix = jax.device_get(matrix)
    x = np.random.default_rng(0).standard_normal((rows, 256)).astype(jnp.bfloat16)
    found = np.asarray(jax.jit(lambda matrix, x: matrix.project(x))(matrix, x), np.float32)

    values, scales = (np.asarray(part[0], np.float32) for part in matrix.weights)
    exact, rounded = (y @ (values * scales).T for y in (x, quantized(x, (1, 256))[2]))
    wanted, other = (rounded, exact) if is_w8a8 else (exact, rounded)
    error = np.linalg.norm(found - wanted)
    assert error < 2**-8 * np.linalg.norm(wanted) and 4 * error < np.linalg.norm(found - other)


@pytest.mark.parametrize(
    ("name", "kind", "rows", "kernel"),
    [("mosaic", "prefill", 1024, "persistent_gemm"), ("triton", "decode", 1, "scaled_matmul")],
)
def test_a_step_of_the_qwen3_8b_shape_holds_the_kernel_under_tp(
    assume_h100, devices, tmp_path, name, kind, rows, kernel
):
    need_triton()
    devices(2)
    model = changed_config(QWEN3_8B, tmp_path, num_hidden_layers=1)
    options = {"quantization": "fp8", "mesh": {"tp": 2}, "implementation": name, "num_pages": 9}
    step = traced_step(model, kind, 1024, rows, **options)
    assert kernel in hlo.kernel_names(str(step.jaxpr))
    if name == "mosaic":  # Lowering a Triton kernel needs JAX's CUDA plugin.
        assert "f8E4M3FN" in step.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
def test_the_kernels_are_as_close_to_float32_as_the_reference_arithmetic():
    def run(**options):
        llm = small_llm(NANO_FP8, dtype="bfloat16", enable_prefix_caching=False, **options)
        prompts = [case["prompt_ids"] + case["greedy_ids"] for case in CASES]
        scored = llm.generate(prompts, greedy(1, prompt_logprobs=0))
        found = [prompt_logprobs(result)[-48:] for result in scored]
        error = np.abs(np.array(found) - [case["greedy_logprobs"] for case in CASES]).mean()
        return llm, error

    (llm, error), (_, reference_error) = run(), run(implementation="xla")
    assert error < 1.5 * reference_error
    # This prompt has no close call, so decoding gives its tokens in bfloat16 too.
    [result] = llm.generate(CASES[0]["prompt"], greedy(logprobs=0))
    assert result.outputs[0].token_ids == CASES[0]["greedy_ids"]
    errors = np.abs(np.array(output_logprobs(result.outputs[0])) - CASES[0]["greedy_logprobs"])
    assert errors.mean() < 0.03
    launched = set().union(*map(hlo.launched, llm._engine.runner.programs.compiled.values()))
    is_mosaic = choose_backend(None).name == "mosaic"
    assert ("few_rows_matmul" if is_mosaic else "scaled_matmul") in launched
