"""The prompts that a command takes as arguments and from `--prompt-file`."""

import os
import sys
from pathlib import Path

from dsa_jax.common.files import decode_text, read_text
from dsa_jax.config import EngineConfig
from dsa_jax.entrypoints.cli.flags import flag
from dsa_jax.errors import RefusalError

PROMPT_FILE = flag("A file that is one prompt, or - for stdin. Repeatable.")
CHAT = flag("Send each prompt as a user's message.", "--chat")


def read_prompts(arguments: list[str], files: list[Path], config: EngineConfig) -> list[str]:
    """The arguments, and then each file's text."""
    for text in arguments:
        if config.sparse is True and text.endswith(".json") and os.path.isfile(text):
            raise RefusalError(f"--sparse takes no value: use --sparse-plan {text}")
    texts = [*arguments, *map(_read_prompt, files)]
    if not texts or not all(texts):
        raise RefusalError("the prompt is empty: give text as an argument, or use --prompt-file")
    return texts


def _read_prompt(path: Path) -> str:
    is_stdin = str(path) == "-"
    origin = "standard input" if is_stdin else path
    text = decode_text(sys.stdin.buffer.read(), origin) if is_stdin else read_text(path)
    if not text:
        raise RefusalError(f"the prompt is empty: {origin} has no text")
    return text
