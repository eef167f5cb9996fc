import pytest

from tests.sampling.support import Grammars


@pytest.fixture(scope="package")
def grammars(tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("tagged"))
