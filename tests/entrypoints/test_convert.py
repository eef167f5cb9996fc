import errno
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from dsa_jax import RefusalError
from dsa_jax.entrypoints import cli
from dsa_jax.models.loading import orbax_files, safetensors_files
from dsa_jax.pallas_kernels.common.arrays import FP8
from tests.support import DATA, NANO, assert_reproduces, changed_config, expected, small_llm

STORED = safetensors.numpy.load_file(NANO / "model.safetensors")


def convert(source, output):
    return cli.run(["convert", f"--model={source}", f"--output={output}"])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    output = tmp_path_factory.mktemp("converted") / "a model"
    assert convert(NANO, output) == 0
    return output


@pytest.mark.parametrize("mesh", [{}, {"tp": 4}], ids=str)
def test_any_mesh_restores_it(devices, converted, mesh):
    devices(mesh.get("tp", 1))
    assert_reproduces(small_llm(converted, mesh=mesh), expected("nano")[:2])


def test_orbax_itself_restores_every_tensor(converted):
    import orbax.checkpoint as ocp

    restored = ocp.PyTreeCheckpointer().restore(converted / "weights")
    assert {n: x.tobytes() for n, x in restored.items()} == {
        n: x.tobytes() for n, x in STORED.items()
    }
    assert [path.name for path in converted.parent.iterdir()] == [converted.name]


def test_version_1_opens():
    [(name, stored)] = orbax_files.find_tensors(DATA / "converted-v1").items()
    assert (name, stored.dtype) == ("model.norm.weight", "BF16")
    assert stored.read(np.s_[0:128,]).tobytes() == STORED[name].tobytes()


def test_fp8_stays_fp8(tmp_path):
    quantised = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source, name = (
        changed_config(NANO, tmp_path / "fp8", quantization_config=quantised),
        "model.embed_tokens.weight",
    )
    tensors = STORED | {
        name: STORED[name].astype(FP8),
        f"{name}_scale_inv": np.full((5, 1), 2, "f4"),
    }
    safetensors.numpy.save_file(tensors, source / "model.safetensors")
    assert convert(source, tmp_path / "new") == 0
    found = orbax_files.find_tensors(tmp_path / "new")
    assert {n: x.read(...).tobytes() for n, x in found.items()} == {
        n: x.tobytes() for n, x in tensors.items()
    }


def test_one_tensor_is_in_memory_at_a_time(converted, tmp_path):
    class Tensor:
        dtype, shape = "F32", (1024, 1024)

        def read(self, index):
            return np.ones(self.shape, np.float32)

    tracemalloc.start()
    try:
        orbax_files.write(NANO, {str(i): Tensor() for i in range(16)}, tmp_path / "new", int)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4 << 20 < peak < 16 << 20


@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.ENOSPC, "No space left"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_failed_conversion_leaves_nothing(tmp_path, monkeypatch, capsys, error, status):
    read, reads = safetensors_files.MappedTensor.read, []

    def fail_later(self, index):
        reads.append(list(tmp_path.iterdir()))
        if len(reads) > 5:
            raise error
        return read(self, index)

    monkeypatch.setattr(safetensors_files.MappedTensor, "read", fail_later)
    assert convert(NANO, tmp_path / "new") == status
    assert status == 130 or "No space left" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    # What kill -9 would have left.
    assert [path.name[:13] for path in reads[-1]] == [".new.partial-"]


def test_nothing_is_overwritten(converted, capsys):
    for output in (converted, converted / "config.json"):
        assert convert(NANO, output) == 2
        assert "exists already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("truncated", "is missing or incomplete"),
        ("no manifest", "has no dsa-jax.json"),
        ({"version": 2}, "version 2 needs a newer dsa-jax"),
        ({"format": "other"}, "the format is 'other'"),
        ({"tensors": []}, "is damaged"),
    ],
)
def test_damage_is_named(converted, tmp_path, damage, cause):
    folder = shutil.copytree(converted, tmp_path / "copy")
    manifest = json.loads((folder / "dsa-jax.json").read_text())
    if damage == "truncated":
        (folder / max(manifest["files"], key=manifest["files"].get)).write_bytes(b"x")
    elif damage == "no manifest":
        (folder / "dsa-jax.json").unlink()
    else:
        (folder / "dsa-jax.json").write_text(json.dumps(manifest | damage))
    with pytest.raises(RefusalError, match=cause):
        small_llm(folder)
