import dataclasses

import numpy as np
import pytest
import safetensors.numpy

from dsa_jax import LLM, RefusalError, SparseConfig
from dsa_jax.common.progress import Progress
from dsa_jax.entrypoints import cli
from dsa_jax.models.registry import load_config
from dsa_jax.text.tokenizer import Tokenizer
from dsa_jax.tools.calibration import roles
from dsa_jax.tools.calibration.run import budgets_for
from dsa_jax.tools.calibration.text import plant_facts
from dsa_jax.tools.calibration.trials import Misses, Quality, Trials
from tests.support import (
    DATA,
    NANO,
    assert_idle,
    changed_config,
    changed_weights,
    checkpoint,
    expected,
    greedy,
    planted_prompts,
    small_llm,
)

BUDGETS = SparseConfig(top_k=160, candidate_blocks=24, method="standard")
SIZES = {"max_model_len": 641, "num_pages": 41}


def test_facts_are_planted_once_and_asked_for_at_the_end():
    tokenizer = Tokenizer(NANO)
    ids, start, answers = plant_facts(tokenizer, "x = 1\n" * 999, 640)
    codes = [tokenizer.decode([ids[p] for p in answer]).strip() for answer in answers]
    assert len(ids) == 640 and len(set(codes)) == 8 and all(len(code) == 6 for code in codes)
    assert all(
        tokenizer.decode(part).count(code) == 1
        for code in codes
        for part in (ids[:start], ids[start:])
    )


def test_one_head_in_a_few_rows_makes_a_layer_a_source():
    under = np.zeros((6, 100, 8, 6, 2))
    under[2, :, :, 1, 1] = 0.5  # Layer 1's selection misses it, and its candidates do not.
    under[4, :10, 3, :4] = 0.9  # The retrieval head.
    risks = roles.risks_of(Misses(under, None))
    chosen = roles.choose_roles(risks, [True, *[False] * 5], 0.3)
    assert chosen == ("dense", "source", "consumer", "reuse", "source", "reuse")


@pytest.mark.parametrize(
    ("with_reuse", "with_consumers", "last"),
    [
        (Quality(0.011, 8), None, "reuse"),
        (Quality(0.011, 7), Quality(0.011, 8), "consumer"),
        (Quality(0.03, 8), Quality(0.011, 8), "consumer"),
        (Quality(0.03, 8), Quality(0.03, 8), "source"),
    ],
)
def test_a_plan_that_fails_its_trial_gives_way_to_a_safer_one(with_reuse, with_consumers, last):
    class Scripted:
        model = load_config(NANO)

        def misses(self, _):
            under = np.zeros((4, 20, 1, 4, 2))
            under[..., 1] = roles._LIMITS[0] - 0.01
            return Misses(under, np.zeros((4, 20, 1)))

        def quality(self, plan):
            outcomes = {"reuse": with_reuse, "consumer": with_consumers, "source": Quality(0.01, 8)}
            return outcomes[plan.roles[-1]] if plan else Quality(0, 8)

    assert roles.choose_plan(Scripted(), BUDGETS, 999).plan.roles == (
        "dense",
        "dense",
        "source",
        last,
    )


@pytest.fixture(scope="module")
def stacked_hybrid(tmp_path_factory):
    """Copies of `hybrid`'s layers: four of attention, with DeltaNet before the first and last."""
    copied, folder = [0, 3, 3, 3, 2, 3], tmp_path_factory.mktemp("stacked")

    def stack(tensors):
        layers = {name: tensors.pop(name) for name in list(tensors) if ".layers." in name}
        for name, x in layers.items():
            for layer, original in enumerate(copied):
                if f"layers.{original}." in name:
                    tensors[name.replace(f"layers.{original}.", f"layers.{layer}.")] = x.copy()

    kinds = ["full_attention" if original == 3 else "linear_attention" for original in copied]
    weights = changed_weights(DATA / "hybrid", folder / "weights", stack)
    return changed_config(weights, folder / "model", num_hidden_layers=6, layer_types=kinds)


@pytest.mark.slow
def test_a_hybrid_gets_roles_for_its_attention_layers(stacked_hybrid, capsys):
    llm = small_llm(stacked_hybrid, **SIZES | {"progress": True})
    # Without tiles, half as many programs compile.
    plan = llm.calibrate(dataclasses.replace(BUDGETS, query_tile=1))
    assert plan.roles[:5] == ("dense", "dense", "dense", "source", "dense")
    assert plan.roles[5] in ("consumer", "reuse")  # It relies on a source across DeltaNet.
    report = capsys.readouterr().err
    assert "\n  3 source " in report and "\n  4 " not in report and "other 2 layers" in report
    assert small_llm(stacked_hybrid, sparse=plan, **SIZES)._engine.config.sparse == plan


@pytest.mark.slow
def test_the_probes_find_a_hybrids_keys_and_queries(stacked_hybrid):
    """The last layer's depend on the DeltaNet states, which pass from chunk to chunk."""
    engine = small_llm(stacked_hybrid, **SIZES)._engine
    passage = plant_facts(engine.processor.tokenizer, None, 310)
    trials = Trials(engine.runner, Progress(False), passage)
    positions = np.array([5, 127, 128, 300, 300, 309], np.int32)
    (queries, caches), runner = trials._probe(positions), trials._runner(None)
    trials._prefill(runner)
    # The four attention layers' pages alternate.
    found, wanted = (np.concatenate(x[1].paged.keys[3::4])[:310] for x in (caches, runner.caches))
    assert np.abs(wanted).sum((1, 2)).all()
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    assert queries.shape == (4, 6, 2, 64) and np.abs(queries).sum((2, 3)).all()


@pytest.mark.slow
def test_a_mesh_measures_what_one_device_does(devices):
    def misses(**mesh):
        llm = small_llm(mesh=mesh, **SIZES)
        passage = plant_facts(llm._engine.processor.tokenizer, None, 640)
        return Trials(llm._engine.runner, Progress(False), passage).misses(BUDGETS)

    wanted = misses()
    # A layer's own selection misses nothing of itself, and others' do.
    assert all(wanted.under[i, :, :, i, 1].max() == 0 for i in range(4))
    assert wanted.under[3, :, :, 0, 1].max() > 0.05 < wanted.own.max()
    devices(8)
    found = misses(dp=2, cp=2, tp=2)
    np.testing.assert_allclose(found.own, wanted.own, atol=1e-3)
    np.testing.assert_allclose(
        *(roles.risks_of(x)[np.tril_indices(4)] for x in (found, wanted)), atol=1e-3
    )


def test_calibrating_leaves_the_engine_whole_and_the_plan_fits_this_model_alone(tmp_path, capsys):
    llm, case = small_llm(**SIZES | {"progress": True}), expected("nano")[0]
    stream = llm.stream(case["prompt"], greedy())
    start, plan = next(stream), llm.calibrate(BUDGETS)
    assert start + "".join(stream) == case["greedy_text"]
    assert_idle(llm)
    assert dataclasses.replace(plan, roles=None, calibrated_for=None) == BUDGETS
    report = capsys.readouterr().err
    assert "KL to dense" in report and "  2 source   " in report

    sizes = [
        "--dtype=float32",
        "--max-model-len=641",
        "--page-size=16",
        "--max-num-batched-tokens=128",
    ]
    command = ["calibrate", f"--model={NANO}", "--top-k=160", "--candidate-blocks=24", *sizes]
    assert cli.run([*command, "--method=standard", f"--output={tmp_path / 'plan.json'}"]) == 0
    assert capsys.readouterr().out == report and SparseConfig.load(tmp_path / "plan.json") == plan

    small_llm(sparse=plan, dtype="bfloat16")
    weights = safetensors.numpy.load_file(NANO / "model.safetensors")
    weights["model.layers.3.self_attn.q_proj.weight"][0, 0] *= 2
    safetensors.numpy.save_file(
        weights, changed_config(NANO, tmp_path / "tuned") / "model.safetensors"
    )
    with pytest.raises(RefusalError, match="calibrated for another model"):
        small_llm(tmp_path / "tuned", sparse=tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("tokens", "given", "top_k", "candidate_blocks"),
    [
        (32767, {}, 2048, 2048),
        (8191, {}, 512, 512),
        (640, {}, 256, 32),
        (8191, {"top_k": 1024}, 1024, 512),
        (8191, {"compress_ratio": 2}, 256, 256),
        (640, {"candidate_blocks": 2048}, 256, 2048),
    ],
)
def test_budgets_that_were_not_given_suit_the_length(tokens, given, top_k, candidate_blocks):
    budgets = budgets_for(tokens, given)
    assert (budgets.top_k, budgets.candidate_blocks) == (top_k, candidate_blocks)


def test_a_short_model_calibrates_with_no_arguments():
    plan = small_llm(**SIZES).calibrate()
    assert (plan.top_k, plan.candidate_blocks, len(plan.roles)) == (256, 32, 4)
    assert (plan.method, plan.tile_tokens) == ("fast", 576)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": SparseConfig()}, "candidate_blocks=2048 needs 24,576"),
        ({"config": BUDGETS, "text": "short"}, "give more text"),
        ({"config": BUDGETS, "tokens": 641}, "tokens must be"),
        ({"config": BUDGETS, "text": ["a"]}, "text must be a string"),
        ({"config": SparseConfig(candidate_blocks=8)}, "raise candidate_blocks"),
        ({"config": True}, "must be a SparseConfig"),
    ],
)
def test_bad_requests(options, cause):
    with pytest.raises(RefusalError, match=cause):
        small_llm(**SIZES).calibrate(**options)


def test_the_command_overwrites_only_a_plan(capsys):
    assert cli.run(["calibrate", f"--model={NANO}", f"--output={NANO / 'config.json'}"]) == 2
    assert "is not a plan" in capsys.readouterr().err


@pytest.mark.gpu
def test_a_calibrated_mini_retrieves_what_dense_does():
    mini, sizes = checkpoint("mini"), {"max_model_len": 8024, "num_pages": 1100, "max_num_seqs": 8}
    dense = LLM(mini, **sizes)
    plan = dense.calibrate(SparseConfig(top_k=256, candidate_blocks=128, method="standard"))
    planted = [planted_prompts(Tokenizer(mini), 8000, seed) for seed in range(4)]
    prompts, codes = ([x for part in parts for x in part] for parts in zip(*planted, strict=True))

    def retrieved(llm):
        results = llm.generate(prompts, greedy(6))
        return sum(
            r.outputs[0].text.startswith(code) for r, code in zip(results, codes, strict=True)
        )

    wanted, found = retrieved(dense), retrieved(LLM(mini, sparse=plan, **sizes))
    print(f"{found} of 32 codes, and dense {wanted}: {plan.roles}")
    assert found >= wanted - 1 >= 24 and {"consumer", "reuse"} & set(plan.roles)
