"""The layer on a mesh, and the layouts of checkpoints with experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from dsa_jax import RefusalError
from dsa_jax.models.formats.dense import DENSE
from dsa_jax.models.formats.fp8 import Fp8Format
from dsa_jax.models.layers import experts, routing
from dsa_jax.models.layers.experts import ExpertsSpec, SharedExpert
from dsa_jax.models.layers.mlp import MlpSpec
from dsa_jax.models.layers.weights import Weights, declared_parameters
from dsa_jax.models.loading.checkpoint import Checkpoint
from dsa_jax.models.loading.fingerprint import fingerprint
from dsa_jax.models.loading.quantize import load_parameter
from dsa_jax.models.registry import load_config
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.routing.reference import choose
from dsa_jax.pallas_kernels.routing.reference import route as reference_route
from dsa_jax.runtime.weights import GraphDef
from dsa_jax.sharding.collectives import on_ranks
from dsa_jax.sharding.mesh import BY_RANK, MeshShape, build_mesh
from tests.cards import need_fp8
from tests.fp8 import QWEN, quantized, quantized_checkpoint
from tests.support import (
    DATA,
    ROOT,
    changed_config,
    changed_weights,
    greedy,
    published,
    small_llm,
)

NANO_MOE, HYBRID_MOE = DATA / "nano-moe", DATA / "hybrid-moe"


def test_choosing_does_not_compare_every_two_experts():
    """XLA never finished compiling that for 8,192 rows on a GPU."""
    logits, bias, groups = jnp.zeros((3, 128)), jnp.zeros(128), routing.Groups(1, 1, 1.0)
    plain = jax.make_jaxpr(lambda x: choose(x, 8, True))(logits)
    grouped = jax.make_jaxpr(lambda x: routing.choose_in_groups(x, bias, 8, True, groups))(logits)
    assert "128,128]" not in f"{plain} {grouped}"


class Layer:
    """One layer with seeded weights, and its arithmetic in NumPy."""

    def __init__(self, spec):
        self.spec, rng = spec, np.random.default_rng(0)
        self.tensors = {
            tensor.name: rng.standard_normal(tensor.shape, np.float32) / tensor.shape[1] ** 0.5
            for parameter in declared_parameters(spec.build)
            for tensor in parameter.tensors
        }

    def read(self, tensor, index, dtype):
        return jnp.asarray(self.tensors[tensor.name][index], dtype)

    def run(self, x, real, shape, held=None, call=lambda module, *x: module(*x)):
        mesh = build_mesh(shape)
        weights = Weights(lambda p: load_parameter(self, p, mesh), x.dtype, shape.tp, held or DENSE)
        graphdef, arrays = GraphDef.split(self.spec.build(weights), mesh)

        @jax.jit
        @on_ranks(mesh, (graphdef.specs, BY_RANK, BY_RANK), BY_RANK)
        def rank(arrays, x, real):
            return call(graphdef.merge(arrays), x, real)

        return np.asarray(rank(arrays, x, real), np.float32)

    def wanted(self, x, block=None):
        def project(x, name):
            matrix = self.tensors[f"mlp.{name}.weight"]
            is_rounded = block and name.endswith("_proj")
            return x @ (quantized(matrix, block)[2] if is_rounded else matrix).T

        def mlp(name):
            gate, up = project(x, f"{name}.gate_proj"), project(x, f"{name}.up_proj")
            return project(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

        p = np.exp(project(x := x.astype(np.float64), "gate"))
        p /= p.sum(1, keepdims=True)
        p *= p >= np.sort(p)[:, [-self.spec.top_k]]
        p /= p.sum(1, keepdims=True) if self.spec.normalize else 1
        out = sum(p[:, [e]] * mlp(f"experts.{e}") for e in range(self.spec.num_experts))
        if self.spec.shared:
            out += mlp("shared_expert") / (1 + np.exp(-project(x, "shared_expert_gate")))
        return out


def spec_of(count, width):
    shared = SharedExpert("shared_expert", MlpSpec(136, 24), is_gated=True)
    return ExpertsSpec(MlpSpec(136, width), count, 2, normalize=False, shared=shared)


def rows_of(count):
    return np.random.default_rng(1).standard_normal((count, 136), np.float32)


@pytest.mark.parametrize(
    ("count", "width", "mesh", "is_whole", "fp8"),
    [
        (4, 256, MeshShape(tp=2), False, None),
        (4, 72, MeshShape(dp=2, cp=2, tp=2), True, None),
        (4, 200, MeshShape(tp=4), True, Fp8Format()),
        (3, 200, MeshShape(tp=2), False, Fp8Format()),
        pytest.param(4, 256, MeshShape(tp=2), False, Fp8Format(True), marks=pytest.mark.slow),
        pytest.param(4, 72, MeshShape(tp=2), True, Fp8Format(True), marks=pytest.mark.slow),
    ],
)
def test_every_cut_gives_the_arithmetic_of_one_device(devices, count, width, mesh, is_whole, fp8):
    """The shared expert counts once, ranks keep to their rows, and NaN padding harms no row."""
    devices(mesh.size)
    layer, x, real = Layer(spec_of(count, width)), rows_of(64), np.arange(64) % 7 != 0
    assert layer.spec.keeps_experts_whole(mesh.tp) == is_whole
    found = layer.run(np.where(real[:, None], x, np.nan), real, mesh, fp8)
    wanted = layer.wanted(x, fp8 and ((1, 1000) if fp8.per_channel else (128, 128)))
    np.testing.assert_allclose(found[real], wanted[real], atol=1e-5)


def test_nothing_is_dropped_when_all_rows_choose_one_ranks_experts(devices):
    devices(2)
    layer, x = Layer(spec_of(4, 72)), np.abs(rows_of(200))
    layer.tensors["mlp.gate.weight"][2:] += 0.05
    assert (np.argsort(x @ layer.tensors["mlp.gate.weight"].T)[:, 2:] >= 2).all()
    found = layer.run(x, np.ones(200, bool), MeshShape(tp=2))
    np.testing.assert_allclose(found, layer.wanted(x), atol=1e-5)


@pytest.mark.parametrize(("rows", "is_w8a8"), [(64, False), (72, True)])
def test_activations_are_rounded_only_for_large_tiles(rows, is_w8a8):
    need_fp8()
    layer = Layer(ExpertsSpec(MlpSpec(136, 128), 4, 2, normalize=True))
    x = rows_of(rows).astype(jnp.bfloat16)
    for name, matrix in layer.tensors.items():
        # Rounded beforehand, since bfloat16 weights can lie halfway between two FP8 values.
        matrix = matrix.astype(x.dtype)
        layer.tensors[name] = quantized(matrix, (128, 128))[2] if "_proj" in name else matrix
    found = layer.run(x, np.ones(rows, bool), MeshShape(), Fp8Format())
    wanted = layer.wanted(x)
    error = np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
    assert 2**-6 < error < 2**-4 if is_w8a8 else error < 2**-7


def tensors_of(folder):
    config = load_config(folder)
    tensors = Checkpoint(folder, config).tensors
    return {n: x.read(tuple(slice(0, size) for size in x.shape)) for n, x in tensors.items()}


def fuse(tensors):
    for scope in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            np.stack([tensors.pop(f"{scope}.experts.{e}.{kind}_proj.weight") for e in range(8)])
            for kind in ("gate", "up", "down")
        )
        tensors[f"{scope}.experts.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{scope}.experts.down_proj"] = down


def test_fused_tensors_are_the_same_model_even_if_they_are_square(tmp_path):
    fused = changed_weights(NANO_MOE, tmp_path, fuse)
    stored = safetensors.numpy.load_file(fused / "model.safetensors")
    assert stored["model.layers.0.mlp.experts.down_proj"].shape == (8, 128, 128)
    np.testing.assert_equal(tensors_of(fused), tensors_of(NANO_MOE))
    assert len({fingerprint(Checkpoint(x, load_config(x))) for x in (fused, NANO_MOE)}) == 1


EXPERTS = "model.language_model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("down_proj", lambda x: x.swapaxes(1, 2).copy(), r"\[64, 128\], but .* needs \[128, 64\]"),
        ("gate_up_proj", lambda x: x[:7], "no tensor .*experts.7.gate_proj.weight"),
        ("gate_up_proj", lambda x: x[:, :127].copy(), "no tensor .*experts.0.gate_proj.weight"),
        ("down_proj", lambda x: np.concatenate([x, x]), "experts.8.down_proj.weight, which"),
    ],
)
def test_a_fused_tensor_of_another_shape_is_refused(tmp_path, name, change, cause):
    def edit(tensors):
        tensors[f"{EXPERTS}.{name}"] = change(tensors[f"{EXPERTS}.{name}"])

    with pytest.raises(RefusalError, match=cause):
        small_llm(changed_weights(HYBRID_MOE, tmp_path, edit))


def test_experts_in_both_layouts_at_once_are_refused(tmp_path):
    def repeat(tensors):
        tensors[f"{EXPERTS}.3.down_proj.weight"] = tensors[f"{EXPERTS}.down_proj"][3]

    with pytest.raises(RefusalError, match=r"experts\.3\.down_proj\.weight under two names"):
        small_llm(changed_weights(HYBRID_MOE, tmp_path, repeat))


def test_a_stack_with_one_wide_tensor_is_widened_exactly(tmp_path):
    wide = "model.layers.0.mlp.experts.5.up_proj.weight"
    model = quantized_checkpoint(NANO_MOE, tmp_path, QWEN, "_scale_inv", (128, 128), wide)
    layer = small_llm(model)._engine.runner.models.target.blocks[0].feed_forward
    assert layer.down.get_value().weights.values.dtype == FP8
    stack, stored = (
        np.asarray(layer.gate_up.get_value().array).reshape(8, 2, 128, 128),
        tensors_of(NANO_MOE),
    )
    np.testing.assert_array_equal(stack[5, 1], stored[wide].astype(np.float32))
    rounded = quantized(stored[wide.replace("up_", "gate_")], (128, 128))[2]
    np.testing.assert_array_equal(stack[5, 0], rounded)


def test_the_config_says_which_layers_have_experts(tmp_path):
    def feed_forwards(**changes):
        return [x.feed_forward for x in load_config(NANO_MOE, overrides=changes).layers]

    mlp, sparse = MlpSpec(128, 256), ExpertsSpec(MlpSpec(128, 128), 8, 2, normalize=True)
    assert feed_forwards() == [sparse, mlp, mlp, sparse]
    assert feed_forwards(mlp_only_layers=[3], decoder_sparse_step=2) == [mlp, sparse, mlp, mlp]
    assert not feed_forwards(norm_topk_prob=None)[0].normalize
    renamed = changed_config(NANO_MOE, tmp_path, num_experts=None, num_local_experts=8)
    assert load_config(renamed) == load_config(NANO_MOE)
    assert load_config(HYBRID_MOE).layers[0].feed_forward.normalize


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"num_experts": 10**9}, "num_experts"),
        ({"moe_intermediate_size": None}, "moe_intermediate_size is missing"),
        ({"mlp_only_layers": 1}, "mlp_only_layers"),
        ({"mlp_only_layers": ["1"]}, "mlp_only_layers"),
        ({"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob"),
    ],
)
def test_a_bad_key_is_named(changes, cause):
    with pytest.raises(RefusalError, match=cause):
        load_config(NANO_MOE, overrides=changes)


def test_a_mesh_that_cannot_work_is_refused_with_those_that_can():
    sizes = {"num_experts": 6, "moe_intermediate_size": 130}
    with pytest.raises(RefusalError, match=r"tp=4 .* 6 experts of 130: tp can be 1 or 2"):
        small_llm(NANO_MOE, hf_overrides=sizes, mesh={"tp": 4})


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3.6-35B-A3B"])
def test_the_shapes_for_benchmarks_are_the_published_ones(name):
    shape = load_config(ROOT / "scripts" / f"{name.lower()}-shape")
    assert shape.layers == load_config(published(name)).layers


@pytest.mark.slow
def test_random_weights_route_about_evenly(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 8, "mlp_only_layers": [], "tie_word_embeddings": False}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 1, "moe_intermediate_size": 8}
    chosen = []

    def spy(*arguments):
        choices = choose(*arguments)
        jax.debug.callback(chosen.append, choices.experts)
        return choices

    monkeypatch.setattr("dsa_jax.pallas_kernels.routing.reference.choose", spy)
    monkeypatch.setattr(experts, "route", reference_route)  # Untraced so far, and no kernel.
    llm = small_llm(changed_config(NANO_MOE, tmp_path, **sizes), random_weights=True)
    llm.generate(np.random.default_rng(0).permutation(512)[:128].tolist(), greedy(1))
    jax.effects_barrier()
    loads = np.array([np.bincount(np.ravel(x), minlength=8) for x in chosen if len(x) == 128])
    # An even choice has a mean of 32 and a deviation of 5.
    assert len(loads) == 8 and loads.std(1).max() < 10
