import types

import jax
import pytest

from dsa_jax.runtime.memory import Footprint, choose_pages
from dsa_jax.sharding.gaps import GAP_BYTES, leave_gaps
from dsa_jax.sharding.memory import exhaustion, free_bytes, more_memory_hint
from tests.support import NANO, abstract_programs


def gpu(stats):
    return types.SimpleNamespace(platform="gpu", device_kind="A GPU", memory_stats=lambda: stats)


def test_a_gpu_has_what_is_left_of_jaxs_share():
    assert free_bytes(gpu({"bytes_limit": 100, "bytes_in_use": 30})) == 70
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" in more_memory_hint(gpu({}))


def test_a_full_card_is_not_cured_by_a_larger_pool():
    pool = exhaustion(gpu({}), Exception("RESOURCE_EXHAUSTED: Out of memory"), 24)
    card = exhaustion(gpu({}), Exception("RESOURCE_EXHAUSTED: : CUDA_ERROR_OUT_OF_MEMORY"), 24)
    assert "num_pages (now 24)" in pool and "0.95" in pool
    assert "other processes" in card and "num_pages" not in card and "0.95" not in card


def test_an_allocator_without_statistics_is_named():
    with pytest.raises(ValueError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        free_bytes(gpu(None))


def test_each_gap_is_freed_and_followed_by_a_wall_that_is_kept(monkeypatch):
    made, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda x, _: made.append(put(x)) or made[-1])
    assert not leave_gaps(gpu({"bytes_limit": 2 * GAP_BYTES, "bytes_in_use": 1})) and not made
    walls = leave_gaps(gpu({"bytes_limit": 2 * GAP_BYTES, "bytes_in_use": 0}))
    assert list(map(id, walls)) == list(map(id, made[1::2]))
    assert [x.is_deleted() for x in made] == [True, False] * len(walls)
    assert sum(x.nbytes for x in made) == GAP_BYTES


@pytest.mark.parametrize(
    ("free", "asked", "pages"), [(1000, None, 1000 - 194), (1000, 1000, 1000), (100, None, 8)]
)
def test_only_pages_that_nobody_asked_for_make_room_for_the_gaps(free, asked, pages):
    _, options = abstract_programs(NANO, num_pages=asked or 1, max_model_len=512)
    options, device = options.with_limits(num_pages=asked or 0), {"bytes_limit": free << 20}
    needs = Footprint(weights=0, page=1 << 20, workspace=0, states=0)
    assert choose_pages(needs, options, [gpu(device | {"bytes_in_use": 0})]) == pages
