"""Names the format of an input that is not JSON Lines, so that it gets one message."""

from pathlib import Path

from dsa_jax.common.files import parse_json
from dsa_jax.entrypoints.batch.lines import UNDECODABLE
from dsa_jax.errors import RefusalError

SIGNATURE_BYTES = 262
# Each binary format's signature, and its offset in the file.
_SIGNATURES = {
    "compressed with gzip": (b"\x1f\x8b", 0),
    "compressed with bzip2": (b"BZh", 0),
    "compressed with xz": (b"\xfd7zXZ\0", 0),
    "compressed with zstd": (b"\x28\xb5\x2f\xfd", 0),
    "a zip archive or an Excel workbook": (b"PK\x03\x04", 0),
    "a tar archive": (b"\0ustar", 256),
    "a Parquet file": (b"PAR1", 0),
    "an Arrow file": (b"ARROW1", 0),
    "an SQLite database": (b"SQLite format 3\0", 0),
}


def check_signature(path: Path, start: bytes) -> None:
    """Refuses a file whose first `SIGNATURE_BYTES` are those of a well-known binary format."""
    for container, (signature, offset) in _SIGNATURES.items():
        if start.startswith(signature, offset):
            raise _refusal(path, f"is {container}")


def check_layout(path: Path, first: str, last: str, has_object: bool) -> None:
    """Refuses text in another layout than an object a line. JSON Lines with bad lines passes.

    Args:
        first, last: The first and last lines that are not blank.
        has_object: Whether any line is a JSON object by itself.
    """
    # In one JSON value that spans many lines, an inner line can be an object by chance.
    if first.startswith("["):
        if not has_object or (last.endswith("]") and not _is_json(first)):
            raise _refusal(path, "is a JSON array", "as `jq -c '.[]'` does")
    elif first.startswith("{"):
        if last.endswith("}") and not last.startswith("{") and not _is_json(first):
            raise _refusal(path, "is pretty-printed JSON", "as `jq -c .` does")
        if first.startswith("{'") and not has_object:
            raise _refusal(path, "holds Python dicts", "with `json.dumps`")
    elif not has_object:
        raise _refusal(path, f"looks like {_guess_from(first)}")


def _guess_from(first_line: str) -> str:
    if "\0" in first_line or UNDECODABLE in first_line:
        return "binary data"
    if first_line.startswith("<"):
        return "XML or HTML"
    if "\t" in first_line:
        return "TSV"
    if "," in first_line or ";" in first_line:
        return "CSV"
    return "plain text or a single column of CSV"


def _is_json(text: str) -> bool:
    try:
        parse_json(text, "it")
    except RefusalError:
        return False
    return True


def _refusal(path: Path, finding: str, how: str = 'such as {"prompt": "Hi"}') -> RefusalError:
    return RefusalError(
        f"{path} {finding}, but the input must be JSON Lines: write plain text with one JSON "
        f"object on each line, {how}"
    )
