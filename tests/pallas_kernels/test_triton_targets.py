"""The Triton kernels compile to machine code for cards that are not here, and fit them."""

import functools
import re
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from dsa_jax import pallas_kernels as ops
from dsa_jax.pallas_kernels import delta_rule, heads, matmul, tiles
from dsa_jax.pallas_kernels.common import dispatch
from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.cards import CARDS, need_triton
from tests.pallas_kernels.test_four_bit import weights_of

KERNELS = {
    "dsa_block_logits",
    "dsa_delta_chunks",
    "dsa_delta_coupling",
    "dsa_delta_decode",
    "dsa_delta_rule",
    "dsa_group_maxima",
    "dsa_latent_attention",
    "dsa_merge_splits",
    "dsa_paged_attention",
    "dsa_prepare_heads",
    "dsa_quantize",
    "dsa_row_scores",
    "dsa_scaled_matmul",
    "dsa_tile_scores",
    "dsa_top_k",
}


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


bf16, f32, i32 = (functools.partial(shaped, x) for x in (jnp.bfloat16, jnp.float32, jnp.int32))


def calls(dim, skip_as_on_sm86=False):
    """With Qwen3-8B's 32/8 heads over 128K keys, and with the largest tiles of each kernel."""
    narrow = FP8 if dispatch.has_fp8() else jnp.bfloat16
    pool, keys = bf16(2048, 64, 8, dim), shaped(narrow, 2048, 64, 8, dim)
    scales = f32(2048, 64, 8) if narrow == FP8 else None

    def scored(function, **options):
        return lambda scales, *rest: function(*rest, key_scales=scales, **options)

    for rows in (1, 32):
        table, q = i32(1, 2048), shaped(narrow, rows, 32, dim)
        if not skip_as_on_sm86:
            yield ops.paged_attention, bf16(rows, 32, dim), pool, pool, table, i32(rows)
        if narrow == FP8:
            yield ops.paged_attention, bf16(rows, 32, dim), keys, keys, table, i32(rows)
        yield (
            scored(ops.paged_scores, score="mass"),
            scales,
            q,
            keys,
            f32(rows, 32),
            table,
            i32(rows),
        )
    q, shared = shaped(narrow, 256, 128, dim), shaped(narrow, 2048, 64, dim)
    yield scored(ops.index_scores), None, q, shaped(narrow, 32768, dim), f32(256, 128)
    blocks = i32(1, 2048), i32(256, 2048), i32(256)
    yield scored(ops.candidate_scores), None, q, shared, f32(256, 128), *blocks
    index = keys, scales, f32(8, 4, 32), i32(1, 2048), i32(8)
    yield tiles.tile_mass, shaped(narrow, 8, 4, 32, dim), *index
    if dim == 128:
        yield ops.selected_attention, bf16(32, 32, dim), pool, pool, i32(32, 2048)
        latent = functools.partial(ops.selected_attention, value_dim=512)
        yield latent, bf16(32, 16, 576), shaped(narrow, 2048, 64, 1, 576), None, i32(32, 2048)
        yield latent, bf16(32, 16, 512), bf16(2048, 64, 1, 512), None, i32(32, 512)
        if not skip_as_on_sm86:
            yield lambda x, ends: ops.top_k(x, 2048, ends=ends), f32(64, 131072), i32(64)
        weights, stack = (shaped(FP8, 4096, 4096), f32(32, 32)), shaped(FP8, 36, 4096, 4096)
        yield (
            lambda layer, *rest: matmul.scaled_matmul(*rest, layer=layer),
            i32(), bf16(64, 4096), stack, f32(36, 32, 32),
        )  # fmt: skip
        if narrow == FP8:
            yield ops.quantize_activations, bf16(8192, 4096)
            yield (
                lambda x_scales, *rest: matmul.scaled_matmul(*rest, x_scales=x_scales),
                f32(8192, 32), shaped(FP8, 8192, 4096), *weights,
            )  # fmt: skip
        block, gates = f32(2, 48, 16, 128), f32(2, 48, 16)
        yield (
            functools.partial(delta_rule.verify, exact=False),
            f32(2, 48, 128, 128), delta_rule.Pending(block, gates, block, i32(2, 48)),
            i32(2), i32(2), delta_rule.Inputs(block, block, block, gates, gates),
        )  # fmt: skip
        keys_of_chunks, gates = f32(8, 16, 32, 128), f32(8, 48, 32)
        chunks = delta_rule.Inputs(*[keys_of_chunks] * 2, f32(8, 48, 32, 128), gates, gates)
        prefill = functools.partial(delta_rule.prefill, dtype=jnp.bfloat16)
        yield prefill, f32(2, 48, 128, 128), chunks, i32(8), i32(8)
        one_row = jax.tree.map(lambda x: f32(*x.shape[:2], 1, *x.shape[3:]), chunks)
        yield delta_rule.decode, f32(2, 48, 128, 128), one_row, i32(8), i32(8)
        yield ops.grouped_matmul, bf16(512, 2048), bf16(8, 1536, 2048), i32(4)
        index = shaped(jnp.uint8, *keys.shape), scales
        with_fp8 = [heads.KVCache(pool, pool, *index), heads.KVCache(index[0], index[0])]
        with_fp8.append(heads.KVCache(pool, pool, shaped(jnp.uint8, 2048, 64, 8, 64), scales))
        for cache in with_fp8 if narrow == FP8 else [heads.KVCache(pool, pool)]:
            yield (
                lambda joined, gains, *rest: heads.prepare_heads(joined, gains, 1e-6, *rest),
                bf16(32, 48, dim), f32(2 * dim), (f32(32, 1, dim // 2),) * 2, cache, i32(32),
            )  # fmt: skip


def lower_to_ptx(calls):
    """Each kernel's name, shared memory and PTX, as jax-triton hands them to JAX's CUDA plugin."""
    plugin = mock.MagicMock()
    plugin.TritonKernelCall.return_value.to_proto.return_value = b""
    with (
        mock.patch("jax_triton.triton_lib.triton_kernel_call_lib", plugin),
        # Its cache must not keep what the mock returns.
        mock.patch("jax_triton.triton_lib.TritonFunction._kernel_cache", {}),
    ):
        for function, *arguments in calls:
            jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return [(x.args[0], *x.args[3:5]) for x in plugin.TritonKernel.call_args_list]


def assemble(ptx, capability, folder):
    from triton.backends.nvidia.compiler import get_ptxas

    assert ".version 8.8" in ptx  # Or the cuda12 extra could not assemble it.
    [target] = re.findall(r"^\.target (sm_\w+)", ptx, re.M)
    assert target.removesuffix("a") == f"sm_{capability}"
    (folder / "kernel.ptx").write_text(ptx)
    # Triton 3.6's ptxas for the cards before Blackwell is too old to read that.
    ptxas = get_ptxas(100 if get_ptxas(capability).version == "12.8" else capability)
    command = [ptxas.path, "-v", "--opt-level=0", f"--gpu-name={target}", "kernel.ptx"]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dim"),
    [*((name, 128) for name in CARDS), ("RTX 3090", 256), ("L40S", 256), ("B200", 256)],
)
def test_kernels_compile_and_fit(name, dim, assume_card, tmp_path, monkeypatch):
    need_triton()
    if name == "L40S":  # Triton 3.6 widens FP8 with an instruction that only Hopper has.
        pytest.importorskip("triton", minversion="3.7")
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")  # It only slows the compilers down.
    assume_card(card := CARDS[name])
    # For paged attention and top-k, an L40S gets the RTX 3090's PTX, but for its `.target` line.
    skip = name == "L40S"
    found = set()
    for kernel, shared_memory, ptx in lower_to_ptx(calls(dim, skip)):
        assert shared_memory <= card.shared_memory, kernel
        assert f"'{kernel}'" in assemble(ptx, card.capability, tmp_path)
        found.add(kernel)
    expected = KERNELS - {"dsa_group_maxima", "dsa_top_k"} if skip else KERNELS
    if not dispatch.has_fp8():
        expected = expected - {"dsa_quantize"}
    assert found == expected or dim != 128


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RTX 3090", "L40S", "RTX 5090"])
def test_four_bit_matmuls_compile_and_fit(name, assume_card, tmp_path, monkeypatch):
    need_triton()
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    assume_card(card := CARDS[name])
    forms = {"zeros 32": 1, "nvfp4 16": 8192, "mxfp4 32": 32}
    calls = [
        (ops.four_bit_matmul, bf16(n, 2048), weights_of(x, 128, 2048).packed)
        for x, n in forms.items()
    ]
    kernels = lower_to_ptx(calls)
    assert len(kernels) == len(forms)
    for kernel, shared_memory, ptx in kernels:
        assert shared_memory <= card.shared_memory
        assert f"'{kernel}'" in assemble(ptx, card.capability, tmp_path)
