import pytest

from dsa_jax.config import EngineConfig
from dsa_jax.engine.builder import build_engine
from tests.support import NANO, SMALL


@pytest.fixture(scope="package")
def engine():
    return build_engine(EngineConfig(model=NANO, **SMALL))
