import json

import pytest

from dsa_jax.entrypoints import cli
from tests.support import NANO, SMALL_FLAGS


class Files:
    def __init__(self, folder, capsys):
        self.input, self.output, self._capsys = folder / "in.jsonl", folder / "out.jsonl", capsys

    def write(self, lines):
        texts = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in lines)
        self.input.write_text("".join(f"{text}\n" for text in texts), encoding="utf-8")

    def arguments(self, *flags):
        files = ["-i", str(self.input), "-o", str(self.output)]
        return ["batch", *files, f"--model={NANO}", *SMALL_FLAGS, *map(str, flags)]

    def run(self, *flags, status=0):
        """What it printed on stderr."""
        found, (out, err) = cli.run(self.arguments(*flags)), self._capsys.readouterr()
        assert (found, out) == (status, ""), err
        return err

    def rows(self):
        rows = map(json.loads, self.output.read_text().splitlines())
        return sorted(rows, key=lambda row: int(row["id"].rsplit("-", 1)[1]))

    def answers(self):
        return [
            (row["custom_id"], row["error"] or row["response"]["body"]["choices"])
            for row in self.rows()
        ]


@pytest.fixture
def files(tmp_path, capsys):
    return Files(tmp_path, capsys)
