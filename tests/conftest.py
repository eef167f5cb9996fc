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
    if item.get_closest_marker("hub") and os.environ.get("HF_HUB_OFFLINE", "0") != "0":
        pytest.skip("HF_HUB_OFFLINE is set")


@pytest.fixture(scope="session", autouse=True)
def private_compile_cache(tmp_path_factory):
    """Subprocesses share one compile cache, which is not the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
        yield


@pytest.fixture
def assume_h100(monkeypatch):
    """Kernels are chosen and planned as on an H100, so that any machine can lower them."""
    monkeypatch.setattr(dispatch, "hopper_card", lambda: H100)
    # JAX does not know that a trace depends on the card.
    jax.clear_caches()
    yield
    jax.clear_caches()
