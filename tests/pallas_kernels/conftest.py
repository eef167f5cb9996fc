import dataclasses

import pytest

from dsa_jax.pallas_kernels.common import dispatch
from tests.cards import CARDS, H100, native, need_triton, on_gpu
from tests.pallas_kernels import emulator


@pytest.fixture(params=dispatch.IMPLEMENTATIONS)
def implementation(request, monkeypatch, capsys):
    """Each implementation. Without a GPU, the kernels run in simulation."""
    if request.param == "xla" or on_gpu():
        yield native(request.param)
        return
    # Few SMs keep the simulated grids small.
    real = H100 if request.param == "mosaic" else CARDS["L40S"]
    card = dataclasses.replace(real, sm_count=4, interpreted=True)
    monkeypatch.setattr(dispatch, "default_card", lambda: card)
    monkeypatch.setattr("dsa_jax.pallas_kernels.selection.mosaic.top_k", emulator.top_k)
    if request.param == "triton":
        need_triton()
        monkeypatch.setattr("jax_triton.triton_call", request.getfixturevalue("triton_call"))
    yield request.param
    # Mosaic's interpreter forgets its races at each launch, but prints every one.
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.fixture(params=["mosaic", "triton"])
def kernels(request):
    """Each implementation that has kernels, for work that is too large to simulate."""
    return native(request.param)


@pytest.fixture(scope="session")
def triton_call():
    from tests.pallas_kernels.triton_interpreter import interpreter

    with interpreter() as call:
        yield call
