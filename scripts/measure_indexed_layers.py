"""Times the layers of models with a trained indexer on a GPU, with random values.

"prefill" runs one layer's scoring, top-k and attention over a prompt. Their cost is linear in the
position, so it times the middle quarter of each 8,192 rows, and counts that four times.
"decode" compares a step of a few whole layers at that context with one at 4K.
"""

import argparse
import collections
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from dsa_jax.config import EngineConfig
from dsa_jax.engine import offline
from dsa_jax.engine.builder import build_engine
from dsa_jax.models.layers.block_indexer import as_slots
from dsa_jax.models.layers.rows import Rows
from dsa_jax.pallas_kernels import Selection, paged_attention, select_source, selected_attention
from dsa_jax.pallas_kernels.attention import attend_to_slots
from dsa_jax.pallas_kernels.attention.union import max_tile_rows
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.runtime.limits import SPAN_ROWS
from dsa_jax.tools.bench.measure import greedy
from dsa_jax.tools.bench.timing import time_jax
from dsa_jax.tools.bench.trace import traced

STRIDE, CHUNK = 8192, 2048  # It times CHUNK rows out of every STRIDE.
PAGE, BUDGET, BLOCK = 64, 2048, 4
# With this much noise on one query, neighbouring rows share about 90% of their blocks at 128K.
NEIGHBOURS_NOISE = 0.07
# With fewer experts a row still reads as many weights, and a small head does not hide the layers.
SMALLER = {"num_hidden_layers": 4, "vocab_size": 8192}
SHAPES: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {"n_routed_experts": 16, "first_k_dense_replace": 0},
    "qwen3.8-flash-next": {"num_experts": 32, "ple_layer_ids": []},
}

# For a chunk's rows, by name: a function and its arguments.
type Parts = dict[str, tuple[Any, ...]]


def normal(seed: int, *shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16).astype(dtype)


@functools.partial(jax.jit, static_argnames="block")
def select(q: Array, keys: Array, scales: Array | None, rows: Rows, block: int) -> Selection:
    operands = q, keys, jnp.ones(q.shape[:2]), rows.page_table, rows.lengths // block
    return select_source(*operands, BUDGET // block, key_scales=scales, num_blocks=None)


select_tokens, select_blocks = (functools.partial(select, block=size) for size in (1, BLOCK))
attend_to_latents = functools.partial(selected_attention, value_dim=512)


def attend_to_blocks(q: Array, keys: Array, values: Array, best: Selection, rows: Rows) -> Array:
    return attend_to_slots(
        q, keys, values, *as_slots(best, rows, BLOCK, PAGE, max_tile_rows(24 // 2))
    )


def deepseek(pages: int, dtype: Any) -> Callable[[Rows], Parts]:
    scales = jnp.ones((pages, PAGE)) if dtype == FP8 else None
    index = normal(0, CHUNK, 64, 128, dtype=dtype), normal(1, pages, PAGE, 128, dtype=dtype), scales
    q, latents = normal(2, CHUNK, 128, 576), normal(3, pages, PAGE, 1, 576, dtype=dtype)
    return lambda rows: {
        "scoring and top-k": (select_tokens, *index, rows),
        "attention": (attend_to_latents, q, latents, None, select_tokens(*index, rows).slots),
    }


def flash_next(pages: int, noise: float) -> Callable[[Rows], Parts]:
    shared = normal(0, CHUNK // SPAN_ROWS, 4, 128).repeat(SPAN_ROWS, axis=0)
    index = shared + noise * normal(1, CHUNK, 4, 128), normal(2, pages, PAGE // BLOCK, 128), None
    qkv = normal(3, CHUNK, 24, 256), normal(4, pages, PAGE, 2, 256), normal(5, pages, PAGE, 2, 256)

    def parts(rows: Rows) -> Parts:
        best = select_blocks(*index, rows)
        if rows.lengths[-1] > pages * PAGE - STRIDE:
            pairs = np.asarray(best.positions).reshape(-1, 2, BUDGET // BLOCK)
            print(
                f"  neighbours share {np.mean([np.isin(*x).mean() for x in pairs]):.0%} of blocks"
            )
        return {
            "scoring and top-k": (select_blocks, *index, rows),
            "attention": (attend_to_blocks, *qkv, best, rows),
            "dense attention": (paged_attention, *qkv, rows.page_table, rows.lengths),
        }

    return parts


def time_chunks(parts: Callable[[Rows], Parts], context: int) -> dict[str, float]:
    """The milliseconds of each part, over all chunks of a prompt."""
    pages = np.random.default_rng(0).permutation(context // PAGE).astype(np.int32)
    total, peak = collections.defaultdict[str, float](float), collections.defaultdict[str, int](int)
    for end in range((STRIDE + CHUNK) // 2, context, STRIDE):
        starts = jnp.arange(end - CHUNK, end, SPAN_ROWS)
        table = jnp.tile(pages[: 1 << (end // PAGE - 1).bit_length()], (len(starts), 1))
        rows = Rows.of_spans(starts, starts + SPAN_ROWS, table, SPAN_ROWS, PAGE)
        for name, call in parts(rows).items():
            timing = time_jax(*call)
            total[name] += timing.microseconds / 1e3 * STRIDE / CHUNK
            peak[name] = max(peak[name], timing.temporary_bytes or 0)
    for name, time in total.items():
        print(f"  {name}: {time:.1f} ms, {peak[name] / 2**20:.0f} MiB of temporaries", flush=True)
    return total


def prefill(model: str, context: int) -> None:
    if model == "qwen3.8-flash-next":
        for label, noise in (("similar", NEIGHBOURS_NOISE), ("unrelated", 100)):
            print(f"A layer of {model}, with {label} queries in neighbouring rows")
            time_chunks(flash_next(context // PAGE, noise), context)
        return
    for dtype in (jnp.bfloat16, FP8):
        print(f"A layer of {model}, with a cache in {jnp.dtype(dtype)}")
        total = time_chunks(deepseek(context // PAGE, dtype), context)
        flops = 2 * 128 * (576 + 512) * BUDGET * context
        print(f"  attention runs at {flops / total['attention'] / 1e9:.0f} TFLOP/s")


def decode(model: str, context: int, steps: int = 32) -> None:
    settings = EngineConfig(
        model=Path(__file__).parent / f"{model}-shape",
        hf_overrides=SMALLER | SHAPES[model],
        random_weights=True,
        quantization="fp8",
        max_model_len=context,
        num_pages=context // PAGE + 128,
        max_num_seqs=1,
        max_num_batched_tokens=2048,
        background_compilation=False,
        progress=False,
    )
    engine, rng = build_engine(settings), np.random.default_rng(0)

    def kernel_microseconds(prompt: np.ndarray, tokens: int) -> float:
        with traced() as kernels:
            offline.generate(engine, [prompt], greedy(tokens))
        return sum(kernel.duration for kernel in kernels)

    def step_microseconds(length: int) -> float:
        prompt = rng.integers(SMALLER["vocab_size"], size=length - 2 * PAGE + 1)
        for _ in range(2):  # The first fills the prefix cache, and each compiles.
            offline.generate(engine, [prompt], greedy(steps + 1))
        with_steps, without = (
            min(kernel_microseconds(prompt, tokens) for _ in range(5)) for tokens in (steps + 1, 1)
        )
        return (with_steps - without) / steps

    short, long = step_microseconds(4096), step_microseconds(context)
    print(f"A step of 4 layers of {model}: {short:.0f} us at 4K, {long:.0f} us at {context:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["prefill", "decode"])
    parser.add_argument("model", choices=list(SHAPES))
    parser.add_argument("--strides", type=int, default=16, help=f"the context, in {STRIDE}s")
    args = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error("it needs a GPU")
    print(jax.devices()[0].device_kind)
    (prefill if args.stage == "prefill" else decode)(args.model, args.strides * STRIDE)


if __name__ == "__main__":
    main()
