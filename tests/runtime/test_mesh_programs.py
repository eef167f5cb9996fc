"""What the compiled steps compute on a rank, and what they move between ranks."""

import json
import math

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from dsa_jax import SparseConfig
from dsa_jax.models.layers.rows import Rows
from dsa_jax.models.layers.sparse_attention import Selected, Sparsity, attend
from dsa_jax.pallas_kernels.common.dispatch import choose_backend
from dsa_jax.pallas_kernels.heads import KVCache, as_queries
from dsa_jax.runtime.buckets import Bucket
from dsa_jax.runtime.limits import SPAN_ROWS
from dsa_jax.runtime.signatures import Sampler
from dsa_jax.sharding.collectives import on_ranks
from dsa_jax.sharding.mesh import BY_RANK, CACHE, CP, TP, MeshShape, build_mesh
from tests import hlo
from tests.support import NANO, QWEN3_8B, abstract_programs, changed_config, run_python, traced_step

VOCAB = 151936


@pytest.fixture
def on_cpus():
    """The XLA implementation shows its arithmetic, which a kernel hides."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_greedy_decoding_moves_nothing_of_vocabulary_size(devices, tmp_path):
    devices(4)
    model = changed_config(NANO, tmp_path, vocab_size=VOCAB, num_hidden_layers=1, layer_types=None)
    options = {"mesh": {"tp": 4}, "num_pages": 4, "dtype": "float32"}
    moved = hlo.collectives(
        traced_step(model, "decode", 9, requests=4, **options).lower().compile()
    )
    assert (
        0 < max(math.prod(shape) for x in moved for shape in x.shapes) <= 8 * 128
    )  # Hidden states.
    sampling = abstract_programs(model, **options)[0].trace(Sampler(4)).lower().compile()
    assert max(x.bytes for x in hlo.collectives(sampling)) == 4 * VOCAB * 4


@pytest.mark.parametrize("query_tile", [1, 16])
def test_a_cp_rank_does_its_share_of_the_scoring(on_cpus, tmp_path, query_tile):
    model = changed_config(NANO, tmp_path, num_hidden_layers=2, layer_types=None)
    plan = SparseConfig(
        top_k=64,
        candidate_blocks=16,
        query_tile=query_tile,
        roles=["source", "consumer"],
        method="standard",
    )

    def dot_products(cp):
        options = {"mesh": {"cp": cp}, "sparse": plan, "num_pages": 64, "max_model_len": 1024}
        bucket = Bucket(4, round_rows=0, rows=512 // cp, tiles=query_tile > 1)
        bucket = bucket._replace(selecting_spans=0 if bucket.tiles else bucket.rows // SPAN_ROWS)
        step = abstract_programs(model, dtype="float32", **options)[0].trace(bucket)
        dots = [x for x in hlo.instructions(step.lower().compile()) if x.opcode == "dot"]
        # XLA drops the source of some, so attention's may be among these.
        scoring = [x for x in dots if ",oi->" not in x.source]
        return sum(math.prod(x.shapes[0]) * x.times for x in scoring)

    # For each of 4 heads: a source's 1,024 keys and a consumer's 128.
    whole = 512 // (4 if query_tile > 1 else 1) * 4 * (1024 + 128)
    alone, one_of_four = map(dot_products, (1, 4))
    assert whole <= alone == 4 * one_of_four


@pytest.mark.parametrize("mode", ["rows", "tiles"])
def test_a_consumer_has_no_temporary_that_grows_with_the_context(on_cpus, mode):
    mesh = build_mesh(MeshShape(cp=2, tp=2))
    # A tile's budget exceeds what it always keeps, or nothing would be scored.
    plan = SparseConfig(top_k=160, tile_top_k=176, candidate_blocks=24, method="standard")

    def temporary_bytes(role, context):
        def rank(q, cache, rows, blocks):
            selected = Selected(row_candidates=blocks, tile_candidates=blocks[::16])
            ways = (None, 1) if mode == "rows" else (rows.positions[:1], 0)
            sparsity = Sparsity.of(plan, rows.lengths[None], *ways, dense=False)
            return attend(as_queries(q, cache), cache, rows, selected, role, sparsity)[0]

        def array(spec, dtype, *shape):
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

        heads, per_row = PartitionSpec(CP, TP), array(BY_RANK, jnp.int32, 64)
        arguments = (
            array(heads, jnp.float32, 64, 4, 64),
            KVCache(*[array(CACHE, jnp.float32, context // 64, 64, 2, 64)] * 3),
            Rows(per_row, per_row, per_row, array(BY_RANK, jnp.int32, 2, context // 64)),
            array(BY_RANK, jnp.int32, 64, 24),
        )
        program = jax.jit(on_ranks(mesh, (heads, CACHE, BY_RANK, BY_RANK), heads)(rank))
        return program.lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    short, long = (temporary_bytes("consumer", context) for context in (4096, 65536))
    assert short == long < temporary_bytes("source", 65536) / 4


MOCKED = """
import json, sys, jax
jax.config.update("jax_mock_gpu_topology", sys.argv[2])
from dsa_jax.sharding import vocabulary
from tests.hlo import launched
from tests.support import *

# A mocked collective leaves its result as memory had it, which can be NaN. All-reduces still run.
psum = jax.lax.psum
jax.lax.psum = lambda x, *a, **k: jax.lax.optimization_barrier((x, psum(x, *a, **k)))[0]
vocabulary.gather_tp = lambda x, axis: jax.numpy.concatenate([x, x], axis)
roles = ["dense", "source", "consumer", "reuse"]
plan = SparseConfig(roles=roles, dense_below=4096, method="standard")
mesh = json.loads(sys.argv[1])
options = {"num_pages": 140, "max_num_seqs": 1, "max_model_len": 8300}
options |= {"implementation": sys.argv[3], "hf_overrides": {"num_hidden_layers": 4}}
options["background_compilation"] = False
llm = LLM(QWEN3_8B, random_weights=True, sparse=plan, mesh=mesh, **options)
[result] = llm.generate(list(range(4096 + 2048 + 128)), greedy(3))
names = set().union(*map(launched, llm._engine.runner.programs.compiled.values()))
print(json.dumps([len(result.outputs[0].token_ids), sorted(names)]))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("mesh", [{"tp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_one_rank_of_a_mocked_mesh_runs_layers_of_the_qwen3_8b_shape(mesh):
    """Its collectives move no data, so its tokens mean nothing."""
    # XLA would wait for the mocked processes' share of the autotuning.
    alone = {"CUDA_VISIBLE_DEVICES": "0", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    name = choose_backend(None).name
    arguments = json.dumps(mesh), f"1x{math.prod(mesh.values())}x1", name
    tokens, kernels = json.loads(run_python("-c", MOCKED, *arguments, env=alone))
    assert tokens == 3
    assert hlo.KERNELS[name]["tiles"] | hlo.KERNELS[name]["decode"] <= set(kernels)


@pytest.mark.parametrize("mesh", [{"tp": 2}, {"cp": 2, "tp": 2}], ids=str)
def test_a_sparse_round_of_the_qwen3_8b_shape_lowers_on_a_mesh(assume_h100, devices, mesh):
    devices(4)
    options = {"mesh": mesh, "sparse": True, "draft": QWEN3_8B.with_name("qwen3-8b-domino-shape")}
    step = traced_step(
        QWEN3_8B, "decode", 37000, requests=4, num_pages=9, max_model_len=40960, **options
    )
    names = hlo.kernel_names(step.lower(lowering_platforms=("cuda",)).as_text())
    assert {"prepare_heads", "gathered_attention", "tile_mass", "top_k"} <= names
