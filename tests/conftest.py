import os

# Tests make many small engines, which must not each claim most of a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from dsa_jax.pallas_kernels import dispatch

ON_HOPPER = dispatch.hopper_card() is not None
H100 = dispatch.Card(sm_count=132, shared_memory=232448)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def assume_h100(monkeypatch):
    """Kernels are chosen and planned as on an H100, so that any machine can lower them."""
    jax.clear_caches()
    monkeypatch.setattr(dispatch, "hopper_card", lambda: H100)
    yield
    jax.clear_caches()
