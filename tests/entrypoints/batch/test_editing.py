"""A row depends on its own line alone, so a change to the input costs only the changed lines."""

import errno
import os

import pytest

UNNAMED, EMPTY = {"prompt": "def ", "max_tokens": 6}, {"custom_id": "empty", "prompt": ""}
A, B, C = (UNNAMED | {"custom_id": name} for name in "abc")
EDITED_B = B | {"prompt": "import "}


def with_schema(names):
    properties = {name: {"const": 1} for name in names}
    schema = {"type": "object", "properties": properties, "required": ["x", "y"]}
    return B | {"structured_outputs": {"json": schema}}


def texts(files):
    return {name: body["choices"][0]["text"] for name, body in files.bodies().items()}


# The input before and after, and how many rows are kept and dropped.
EDITS = {
    "append": ([A], [A, B], 1, 0),
    "insert": ([A, B], [C, A, "", B], 2, 0),
    "reorder": ([A, B, C], [C, A, B], 3, 0),
    "edit": ([A, B, C], [A, EDITED_B, C], 2, 1),
    "reorder a schema's properties": ([A, with_schema("xy")], [A, with_schema("yx")], 1, 1),
    "spell otherwise": (
        [A | {"n": 1}, B],
        [
            '{"n":1.0,"prompt":"d\\u0065f ","stop":null,"max_tokens":6,"custom_id":"a"}',
            {"custom_id": "b", "url": "/v1/completions", "body": UNNAMED | {"user": "u"}},
        ],
        2,
        0,
    ),
    "append without ids": ([UNNAMED], [UNNAMED, UNNAMED], 1, 0),
    "insert without ids": ([UNNAMED, {"prompt": "x"}], [UNNAMED, UNNAMED, {"prompt": "x"}], 1, 1),
    "repair a body": ([A, EMPTY], [A, EMPTY | UNNAMED], 1, 1),
    "repair the JSON": ([A, '{"prompt"'], [A, B], 1, 1),
    "delete an unreadable line": ([A, B, '{"prompt"'], [A, B], 2, 1),
    "move a bad line": ([EMPTY], [A, EMPTY], 0, 1),
    "repeat an id": ([A, B], [A, B, EDITED_B], 2, 0),
    "repeat an id earlier": ([A, B], [EDITED_B, A, B], 1, 1),
    "delete the first of a repeated id": ([A, B, EDITED_B], [A, "", EDITED_B], 1, 2),
    "move the first of a repeated id": ([A, B, EDITED_B], [B, A, EDITED_B], 2, 1),
}


@pytest.mark.parametrize(("before", "after", "kept", "dropped"), EDITS.values(), ids=EDITS)
def test_a_resumed_output_equals_a_new_one(files, recwarn, before, after, kept, dropped):
    def run_on(lines):
        files.write(lines)
        ids = [line.get("custom_id", i) for i, line in enumerate(lines) if isinstance(line, dict)]
        has_bad_line = EMPTY in lines or '{"prompt"' in lines or len(set(ids)) < len(ids)
        return files.run(status=int(has_bad_line))

    run_on(before)
    summary, resumed = run_on(after), files.answers()
    assert f", {kept} from earlier runs" in summary if kept else "earlier runs" not in summary
    warnings = [str(x.message).split()[0] for x in recwarn if "will be dropped" in str(x.message)]
    assert warnings == ([str(dropped)] if dropped else [])
    files.output.unlink()
    run_on(after)
    assert resumed == files.answers()


def test_equal_bodies_draw_differently_unless_they_have_a_seed(files):
    files.write([A, B, UNNAMED, UNNAMED, C | {"seed": 5}, UNNAMED | {"seed": 5}])
    files.run()
    found = texts(files)
    assert len(set(found.values())) == 5 and found["c"] == found["line-6"]


def test_a_seed_of_minus_one_is_no_seed(files):
    def run_on(lines, *flags):
        files.output.unlink(missing_ok=True)
        files.write(lines)
        files.run(*flags)
        return texts(files)

    minus_one = [A | {"seed": -1}, B | {"seed": -1}]
    assert run_on(minus_one) == run_on([A, B]) == run_on([A, B], "--seed=-1")
    assert run_on(minus_one, "--seed=5") == run_on([A | {"seed": 5}, B | {"seed": 5}])


@pytest.mark.parametrize(
    ("after", "cause"),
    [
        ([A], "custom_id 'b' is not in"),
        ([A, C], "custom_id 'b' is not in"),
        ([A | {"n": 2}, EDITED_B], "none of its rows matches"),
    ],
)
def test_an_output_of_another_input_is_refused_and_left_alone(files, after, cause):
    files.write([A, B])
    files.run()
    before = files.output.read_bytes()
    files.write(after)
    message = files.run(status=2)
    assert cause in message and "another input" in message
    assert files.output.read_bytes() == before


@pytest.fixture
def edited(files):
    files.write([A, B])
    files.run()
    files.write([A, EDITED_B])
    with pytest.warns(match="1 of the 2 rows"):
        yield files


def test_a_rewrite_keeps_the_link_and_the_permissions(edited, tmp_path):
    target = edited.output.rename(tmp_path / "target.jsonl")
    target.chmod(0o640)
    edited.output.symlink_to(target)
    edited.run()
    assert edited.output.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert [row["custom_id"] for row in edited.rows()] == ["a", "b"]


def test_no_row_is_dropped_by_a_run_that_is_refused(edited, monkeypatch, tmp_path):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = edited.output.read_bytes()
    assert "another model" in edited.run("--temperature=0", status=2)
    monkeypatch.setattr(os, "replace", no_room)
    assert "No space left" in edited.run(status=2)
    assert edited.output.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
