"""Warnings that point at the user's own line, however deep in the package they arise."""

import os
import warnings
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def warn(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(_PACKAGE,))
