"""What was written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.released import program

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def assert_keeps(found, recorded, path):
    """A later release may add names and fields, but must keep the recorded ones."""
    if isinstance(recorded, dict):
        assert recorded.keys() <= found.keys(), path
        for key, value in recorded.items():
            assert_keeps(found[key], value, f"{path}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), path
        for i, value in enumerate(recorded):
            assert_keeps(found[i], value, f"{path}[{i}]")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, abs=1e-4), path
    else:
        assert found == recorded, path


@pytest.mark.filterwarnings("ignore:prefix caching is off")
@pytest.mark.parametrize("part", program.PARTS, ids=lambda part: part.__name__)
def test_the_released_interface_gives_its_recorded_results(part):
    assert_keeps(program.run(part), RECORDED[part.__name__], part.__name__)
