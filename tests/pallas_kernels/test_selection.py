import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsa_jax.pallas_kernels import candidate_blocks, top_k
from dsa_jax.pallas_kernels.common.dispatch import Card
from dsa_jax.pallas_kernels.selection import threshold_key
from dsa_jax.pallas_kernels.selection.mosaic.plan import MAX_CLUSTER, plan_top_k
from tests.cards import H100
from tests.pallas_kernels import emulator, oracle

DTYPES = [np.float32, jnp.bfloat16]


def awkward_rows(rng, width):
    """Rows that defeat a sampled threshold, a histogram, or a careless comparison."""
    normal = lambda: rng.standard_normal(width)  # noqa: E731
    mixed = lambda rare, share: np.where(rng.random(width) < share, rare, normal())  # noqa: E731
    return np.array(
        [
            normal(),
            np.exp(4 * normal()),
            normal().cumsum(),
            np.arange(width),
            -np.arange(width),
            np.zeros(width),
            rng.integers(0, 3, width),
            rng.choice([0.0, -0.0], width),
            1 + rng.permutation(width) * 2.0**-23,
            normal() * 1e-40,
            np.where(rng.random(width) < 0.005, 1.0, 0.0),
            mixed(np.inf, 0.001),
            mixed(-np.inf, 0.999),
            mixed(np.nan, 0.5),
            mixed(-np.nan, 0.999),
            rng.choice([np.nan, -np.inf], width, p=[0.999, 0.001]),
            np.full(width, np.nan),
            np.where(np.arange(width) % 64 < 8, 9, 0) + normal(),
        ],
        np.float32,
    )


def assert_exact(scores, k, implementation, **bounds):
    found = top_k(scores, k, implementation=implementation, **bounds)
    assert found.dtype == jnp.int32
    np.testing.assert_array_equal(found, oracle.top_k(scores, k, **bounds))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("width", "k"), [(1, 1), (51, 16), (4099, 4096), (20011, 1), (40000, 2048)]
)
def test_awkward_rows(implementation, dtype, width, k):
    assert_exact(awkward_rows(np.random.default_rng(k), width).astype(dtype), k, implementation)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "k"), [(51, 64), (4099, 16), (9000, 2048)])
def test_the_reference_of_a_gpu_is_exact_too(assume_h100, dtype, width, k):
    rng = np.random.default_rng(k)
    scores = awkward_rows(rng, width).astype(dtype)
    starts, ends = np.sort(rng.integers(-9, width + 9, (2, len(scores)), np.int32), axis=0)
    assert_exact(scores, k, "xla")
    assert_exact(scores, k, "xla", starts=starts, ends=ends)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_one_row_is_split_and_spans_several_windows(implementation, dtype):
    for row in awkward_rows(np.random.default_rng(0), 140003).astype(dtype):
        assert_exact(row[None], 1000, implementation)


@pytest.mark.parametrize("seed", range(4))
def test_random_intervals(implementation, seed):
    rng = np.random.default_rng(seed)
    width, k = int(rng.integers(9000, 30000)), int(rng.integers(1, 4097))
    scores = awkward_rows(rng, width).astype(DTYPES[seed % 2])
    starts = rng.integers(0, width // 2, len(scores), np.int32)
    ends = rng.integers(starts, width + 1).astype(np.int32)
    ends[:4] = starts[:4] + np.array([0, k - 1, k, k + 1])
    assert_exact(scores, k, implementation, starts=starts, ends=ends)


@pytest.mark.parametrize(("start", "end"), [(3, 20), (1, 104), (5, 3001), (7, 69999)])
def test_intervals_of_a_split_row(implementation, start, end):
    bounds = {"starts": np.array([start], np.int32), "ends": np.array([end], np.int32)}
    for row in awkward_rows(np.random.default_rng(0), 70000)[[0, 6, 14]]:
        assert_exact(row[None], 100, implementation, **bounds)


@pytest.mark.parametrize(("width", "k"), [(17000, 3), (70001, 4096), (300000, 2500)])
def test_winners_crowd_into_few_groups_or_stand_one_in_each(implementation, width, k):
    """Triton ranks groups of neighbours by their maxima, on several levels in a long row."""
    scores, bounds = np.zeros((4, width), np.float32), np.array([[0, 0, 5, 7], [width] * 4], "i4")
    scores[0, -k:] = scores[1, :: width // k] = scores[2, 3::4] = scores[3, :7] = 1
    bounds[1, 2] = width - 2
    assert_exact(scores, k, implementation, starts=bounds[0], ends=bounds[1])


def test_wild_intervals_are_clipped(implementation):
    scores = np.random.default_rng(0).standard_normal((5, 300), np.float32)
    starts = np.array([-7, 400, 200, -(2**31), 5], np.int32)
    ends = np.array([100, 500, 100, 2**31 - 1, -3], np.int32)
    assert_exact(scores, 10, implementation, starts=starts, ends=ends)


def test_zeros_fill_up_from_the_lowest_index(implementation):
    scores = np.zeros((1, 8320), np.float32)
    scores[0, -100:] = 1
    found = top_k(scores, 2048, implementation=implementation)
    assert found[0].tolist() == [*range(1948), *range(8220, 8320)]


def test_consecutive_floats(implementation):
    order = np.random.default_rng(0).permutation(8192).astype(np.int32)
    scores = (np.float32(1).view(np.int32) + order).view(np.float32)
    found = top_k(scores[None], 2048, implementation=implementation)
    np.testing.assert_array_equal(found[0], np.flatnonzero(order >= 8192 - 2048))


def test_minus_infinity_is_a_score_like_any_other(implementation):
    scores = np.full((1, 51), -np.inf, np.float32)
    scores[0, [20, 30, 50]] = 1
    assert top_k(scores, 16, implementation=implementation)[0].tolist() == [*range(13), 20, 30, 50]


@pytest.mark.parametrize(("num_blocks", "block_size"), [(1, 8), (12, 8), (200, 8), (7, 5)])
def test_candidate_blocks(implementation, num_blocks, block_size):
    rng = np.random.default_rng(num_blocks)
    scores = np.delete(awkward_rows(rng, 1003), 9, axis=0)  # XLA's maximum flushes subnormals.
    lengths = rng.integers(0, 1004, len(scores), np.int32)
    lengths[:4] = 0, 1, 8, 2000
    options = {"num_blocks": num_blocks, "block_size": block_size, "implementation": implementation}
    found = np.asarray(jax.jit(lambda *x: candidate_blocks(*x, **options))(scores, lengths))
    for row, length, blocks in zip(scores, lengths, found, strict=True):
        expected = oracle.candidate_blocks_row(row[:length], num_blocks, block_size)
        np.testing.assert_array_equal(blocks, expected)


@pytest.mark.gpu
def test_candidate_blocks_of_many_long_rows(kernels):
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((600, 20003), np.float32)
    lengths = rng.integers(20004, size=600, dtype=np.int32)
    found = np.asarray(candidate_blocks(scores, lengths, num_blocks=64, implementation=kernels))
    for row, length, blocks in zip(scores[::20], lengths[::20], found[::20], strict=True):
        np.testing.assert_array_equal(blocks, oracle.candidate_blocks_row(row[:length], 64, 8))


@pytest.mark.parametrize("k", [512, 2048])
def test_an_ordinary_row_is_read_once(k):
    rng = np.random.default_rng(k)
    noise = rng.standard_normal((4, 131072))
    smooth = np.exp(noise + 2 * rng.standard_normal((4, 4096)).repeat(32, 1))
    scores = np.concatenate([noise, smooth]).astype(np.float32)
    plan = plan_top_k(H100, 2048, 131072, k)
    for row in range(len(scores)):
        _, bytes_read = emulator.run_row(scores, row, 0, 131072, k, plan)
        assert bytes_read < 1.05 * scores[row].nbytes


@pytest.mark.parametrize("tie", [0.0, -1.0, np.inf, -np.inf, np.nan])
def test_a_row_of_ties_is_read_little_more_than_once(tie):
    noise = np.random.default_rng(0).standard_normal((1, 131072))
    scores = np.where(noise > 3, noise, tie).astype(np.float32)
    plan = plan_top_k(H100, 2048, 131072, 2048)
    found, bytes_read = emulator.run_row(scores, 0, 0, 131072, 2048, plan)
    np.testing.assert_array_equal(found, oracle.top_k(scores, 2048)[0])
    assert bytes_read < 1.1 * scores.nbytes


@pytest.mark.parametrize("sm_count", [80, 108, 114, 132, 148, 224])
@pytest.mark.parametrize("shared_memory", [163 << 10, 227 << 10])
def test_plan_fits_any_card(sm_count, shared_memory):
    card = Card(sm_count, shared_memory)
    for rows in (1, 2, 17, 64, sm_count, sm_count + 1, 100_000):
        for width, k in ((1, 1), (16384, 512), (131072, 2048), (1 << 22, 4096)):
            plan = plan_top_k(card, rows, width, k)
            assert plan.shared_bytes <= shared_memory
            assert plan.capacity > k
            assert plan.splits <= MAX_CLUSTER
            assert plan.splits == 1 or rows * plan.splits <= sm_count
    assert plan_top_k(card, 1, 131072, 2048).splits == MAX_CLUSTER


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 20, 64, 300])
def test_reruns_are_identical_under_every_plan(kernels, rows):
    scores = awkward_rows(np.random.default_rng(rows), 131072)
    picks = np.arange(rows) % len(scores)
    expected, scores = oracle.top_k(scores, 2048)[picks], jnp.asarray(scores)[picks]
    for _ in range(20):
        np.testing.assert_array_equal(top_k(scores, 2048, implementation=kernels), expected)


@pytest.mark.gpu
@pytest.mark.memory_hungry
def test_more_rows_than_a_grid_axis_and_more_scores_than_int32(kernels):
    scores = jax.jit(lambda: jax.random.normal(jax.random.key(0), (66000, 33001), jnp.bfloat16))()
    found = top_k(scores, 64, implementation=kernels)
    np.testing.assert_array_equal(found[-3:], oracle.top_k(scores[-3:], 64))


@pytest.mark.gpu
def test_a_slice_at_any_offset_is_a_valid_operand(kernels):
    flat = np.random.default_rng(0).standard_normal(9000).astype(np.float32)
    found = jax.jit(lambda x: top_k(x[36:8228].reshape(2, -1), 8, implementation=kernels))(flat)
    np.testing.assert_array_equal(found, oracle.top_k(flat[36:8228].reshape(2, -1), 8))


@pytest.mark.parametrize("bits", [0x3, 0xC0000003, 0xFFFFFFFF])
def test_the_threshold_is_the_key_at_which_the_weights_suffice(bits):
    rng = np.random.default_rng(bits)
    keys = rng.integers(2**32, size=(300, 40), dtype=np.uint32) & np.uint32(bits)
    keys[::3, 0] = 2**32 - 1
    weights, needed = rng.integers(4, size=keys.shape), rng.integers(1, 70, len(keys))
    reached = ((keys[:, None] >= keys[..., None]) * weights[:, None]).sum(2)
    wanted = np.where(reached >= needed[:, None], keys, 0).max(1)
    np.testing.assert_array_equal(threshold_key(keys, weights, needed), wanted)
