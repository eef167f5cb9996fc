import types

import pytest

from dsa_jax.sharding.memory import free_bytes, more_memory_hint


def gpu(stats):
    return types.SimpleNamespace(platform="gpu", device_kind="A GPU", memory_stats=lambda: stats)


def test_a_gpu_has_what_is_left_of_jaxs_share():
    assert free_bytes(gpu({"bytes_limit": 100, "bytes_in_use": 30})) == 70
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" in more_memory_hint(gpu({}))


def test_an_allocator_without_statistics_is_named():
    with pytest.raises(ValueError, match="XLA_PYTHON_CLIENT_ALLOCATOR"):
        free_bytes(gpu(None))
