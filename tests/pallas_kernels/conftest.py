import pytest

from dsa_jax.pallas_kernels import dispatch
from dsa_jax.pallas_kernels.mosaic import top_k as top_k_kernel
from tests.conftest import H100, ON_HOPPER
from tests.pallas_kernels import emulator


@pytest.fixture(params=["xla", "mosaic"])
def implementation(request, monkeypatch, capsys):
    """Each implementation. Without a Hopper GPU, the Mosaic kernels run in simulation."""
    if request.param == "xla" or ON_HOPPER:
        yield request.param
        return
    # Few SMs keep the simulated grids small.
    card = dispatch.Card(sm_count=4, shared_memory=H100.shared_memory, interpreted=True)
    monkeypatch.setattr(dispatch, "hopper_card", lambda: card)
    monkeypatch.setattr(top_k_kernel, "top_k", emulator.top_k)
    yield request.param
    # The interpreter forgets its races at each launch, but prints every one.
    assert "RACE DETECTED" not in capsys.readouterr().out
