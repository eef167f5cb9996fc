"""The source and consumer calls. Their parts are tested under every implementation elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax import RefusalError
from dsa_jax.pallas_kernels import candidate_scores, paged_scores, select_consumer, select_source
from dsa_jax.pallas_kernels.common.arrays import FP8
from dsa_jax.pallas_kernels.common.dispatch import IMPLEMENTATIONS, has_fp8
from dsa_jax.pallas_kernels.indexer import chunked
from tests.cards import native
from tests.pallas_kernels import oracle

PAGE, WIDTH, SPANS, SPAN_ROWS, K, BLOCKS = 16, 20, 3, 7, 24, 6
ROWS = SPANS * SPAN_ROWS
NARROW = FP8 if has_fp8() else jnp.bfloat16


@pytest.fixture(params=IMPLEMENTATIONS)
def implementation(request):
    return native(request.param)


class Problem:
    """Small integers, so that every implementation's scores are exact and ties are common."""

    def __init__(self, seed, ratio, keep=(0, 0)):
        rng = np.random.default_rng(seed)
        self.ratio, self.keep = ratio, keep
        self.q = rng.integers(-1, 2, (2, ROWS, 8, 64)).astype(NARROW)
        self.pages = rng.integers(-1, 2, (SPANS * WIDTH, PAGE, 64)).astype(NARROW)
        self.scales = rng.choice([0.5, 1], self.pages.shape[:2]).astype(np.float32)
        self.weights = rng.integers(-2, 3, (ROWS, 8)).astype(np.float32)
        self.table = rng.permutation(SPANS * WIDTH).reshape(SPANS, WIDTH).astype(np.int32)
        ends = [SPAN_ROWS - 1, 30 * ratio, PAGE * WIDTH * ratio]
        self.lengths = np.concatenate(
            [end - np.arange(SPAN_ROWS)[::-1] for end in ends], dtype="i4"
        )
        self.options = {
            "key_scales": self.scales,
            "compress_ratio": ratio,
            "keep_first": keep[0],
            "keep_last": keep[1],
        }

    def source(self, **options):
        operands = self.q[0], self.pages, self.weights, self.table, self.lengths
        return select_source(*operands, K, **{"num_blocks": BLOCKS} | self.options | options)

    def consumer(self, blocks, **options):
        operands = self.q[1], self.pages, self.weights, self.table, blocks, self.lengths
        return select_consumer(*operands, K, **self.options | options)

    def scores(self, layer, r):
        where = self.table[r // SPAN_ROWS], range(self.lengths[r] // self.ratio)
        keys, scales = (oracle.gather(x, *where)[:, None] for x in (self.pages, self.scales))
        scores, _ = oracle.scores_row(self.q[layer, r], keys, scales, self.weights[r], "relu")
        return oracle.with_kept(scores, self.lengths[r], self.ratio, *self.keep)

    def check(self, found, layer, blocks=None):
        found, blocks = jax.device_get((found, blocks))
        for r, length in enumerate(self.lengths):
            candidates = None if blocks is None else np.asarray(blocks[r])
            positions = oracle.select_row(self.scores(layer, r), length, K, self.ratio, candidates)
            size = PAGE * self.ratio
            slots = self.table[r // SPAN_ROWS][positions // size] * size + positions % size
            np.testing.assert_array_equal(found.positions[r], oracle.padded(positions, K))
            np.testing.assert_array_equal(found.slots[r], oracle.padded(slots, K))


@pytest.mark.parametrize(("ratio", "keep"), [(1, (0, 0)), (2, (0, 0)), (2, (3, 8)), (1, (8, 128))])
def test_source_then_consumer(implementation, ratio, keep):
    problem = Problem(ratio, ratio, keep)
    source = problem.source(implementation=implementation)
    problem.check(source, 0)
    for r, blocks in enumerate(np.asarray(source.blocks)):
        expected = oracle.candidate_blocks_row(problem.scores(0, r), BLOCKS)
        np.testing.assert_array_equal(blocks, expected)
    problem.check(problem.consumer(source.blocks, implementation=implementation), 1, source.blocks)


@pytest.mark.parametrize(("ratio", "keep"), [(1, (0, 0)), (2, (0, 1)), (2, (5, 7)), (1, (9, 400))])
def test_a_source_reads_no_score_past_a_rows_end(ratio, keep, monkeypatch):
    """Mosaic leaves those columns unwritten. Only the kept keys are raised among them."""

    def with_rubbish(q, pages, weights, table, lengths, *, fill, **options):
        scores = paged_scores(q, pages, weights, table, lengths, **options)
        columns = jnp.arange(scores.shape[1])
        rubbish = jnp.where(columns % 3, jnp.inf, jnp.nan)
        return scores if fill else jnp.where(columns < lengths[:, None], scores, rubbish)

    monkeypatch.setattr(chunked, "paged_scores", with_rubbish)
    problem = Problem(3, ratio, keep)
    # No other test has this budget, so none shares the patched trace.
    source = problem.source(memory_budget=12345678)
    problem.check(source, 0)
    for r, blocks in enumerate(np.asarray(source.blocks)):
        expected = oracle.candidate_blocks_row(problem.scores(0, r), BLOCKS)
        np.testing.assert_array_equal(blocks, expected)


@pytest.mark.parametrize("rows_at_a_time", [4, 15])
def test_chunks_and_tails_change_nothing(implementation, rows_at_a_time):
    problem, tail = Problem(0, 1), np.array([20, 19, 6, 13, 12], np.int32)
    options = {"implementation": implementation}
    whole = problem.source(**options)
    in_chunks = problem.source(
        memory_budget=rows_at_a_time * 4 * PAGE * WIDTH, publish_rows=tail, **options
    )
    problem.check(in_chunks, 0)
    np.testing.assert_array_equal(in_chunks.blocks, whole.blocks[tail])
    budget = rows_at_a_time * 4 * 8 * BLOCKS
    problem.check(problem.consumer(whole.blocks, memory_budget=budget, **options), 1, whole.blocks)


def test_a_consumer_within_its_budget_is_the_plain_top_k(implementation):
    problem = Problem(1, 1)
    blocks = problem.source(num_blocks=PAGE * WIDTH // 8, implementation=implementation).blocks
    problem.check(problem.consumer(blocks, implementation=implementation), 1)


@pytest.mark.parametrize("num_blocks", [BLOCKS, PAGE * WIDTH // 8])
def test_a_consumer_can_rank_rounded_scores(implementation, num_blocks):
    problem = Problem(1, 1)
    # One head adds a large constant, so that rounding hides much of the others.
    problem.q[:, :, 0], problem.pages[..., 0], problem.weights[:, 0] = np.eye(64)[0], 1, 4096
    blocks = problem.source(num_blocks=num_blocks, implementation=implementation).blocks
    found = problem.consumer(blocks, score_dtype=jnp.bfloat16, implementation=implementation)
    assert (found.slots != problem.consumer(blocks, implementation=implementation).slots).any()
    exact = problem.scores
    problem.scores = lambda *x: oracle.f64(exact(*x).astype(jnp.bfloat16))
    problem.check(found, 1, blocks)
    with pytest.raises(RefusalError, match="score_dtype must be float32 or bfloat16"):
        problem.consumer(blocks, score_dtype=jnp.float16)


def test_the_last_chunk_of_a_prompt_sees_every_earlier_key(implementation):
    rows, tokens = 6042 - 2 * 2048, 6042
    keys = np.zeros((95 * 64, 64), jnp.bfloat16)
    best = np.arange(5, 4096, 300)
    keys[best] = 1
    found = select_source(
        np.ones((rows, 1, 64), jnp.bfloat16), keys.reshape(95, 64, 64), np.ones((rows, 1), "f4"),
        np.arange(95, dtype="i4")[None], np.arange(tokens - rows, tokens, dtype="i4") + 1,
        len(best), num_blocks=None, memory_budget=8 << 20, implementation=implementation,
    )  # fmt: skip
    np.testing.assert_array_equal(found.positions, np.tile(best, (rows, 1)))


def temporaries(function, rows, context):
    shaped = jax.ShapeDtypeStruct
    arguments = (
        shaped((rows, 8, 64), jnp.bfloat16),
        shaped((context // 64, 64, 64), jnp.bfloat16),
        shaped((rows, 8), jnp.float32),
        shaped((1, context // 64), jnp.int32),
        shaped((rows, 64), jnp.int32),
        shaped((rows,), jnp.int32),
    )
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_a_consumers_memory_does_not_grow_with_the_context():
    consumer = lambda *arguments: select_consumer(*arguments, 64)  # noqa: E731
    assert temporaries(consumer, 32, 1 << 19) <= temporaries(consumer, 32, 1 << 13)


def test_a_sources_memory_follows_its_budget_and_not_its_rows():
    def source(q, pages, weights, table, _, lengths):
        return select_source(
            q, pages, weights, table, lengths, 8, num_blocks=8, memory_budget=4 << 20
        )

    assert temporaries(source, 4096, 1 << 14) < 1.1 * temporaries(source, 256, 1 << 14)


@pytest.mark.gpu
@pytest.mark.parametrize("score", ["relu", "mass"])
def test_reruns_are_identical(kernels, score):
    rng = np.random.default_rng(0)
    q = jnp.asarray(rng.standard_normal((128, 32, 128), np.float32), NARROW)
    pages = jnp.asarray(rng.standard_normal((512, 64, 8, 128), np.float32), NARROW)
    table = rng.permutation(512).astype(np.int32)[None].repeat(4, 0)
    operands, lengths = (q, pages, jnp.full((128, 32), 0.1), table), jnp.arange(32000, 32128)
    options = {"score": score, "implementation": kernels}

    def run():
        source = select_source(*operands, lengths, 2048, num_blocks=512, **options)
        return (
            source,
            select_consumer(*operands, source.blocks, lengths, 2048, **options),
            paged_scores(*operands, lengths, **options),
            candidate_scores(*operands, source.blocks, lengths, **options),
        )

    first = run()
    for _ in range(20):
        jax.tree.map(np.testing.assert_array_equal, run(), first)
