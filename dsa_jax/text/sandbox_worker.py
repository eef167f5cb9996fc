"""The child process in which `sandbox` renders chat templates."""

import functools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from dsa_jax.common.limited_process import serve

MAX_ERROR_CHARACTERS = 1000


def main() -> None:
    # transformers imports torch wherever it is installed, which takes seconds and is not needed.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers.utils.chat_template_utils import render_jinja_template

    serve(functools.partial(_answer, render_jinja_template))


def _answer(render: Callable[..., Any], data: bytes, max_characters: int) -> dict[str, str]:
    source, messages, variables = pickle.loads(data)
    try:
        [prompt], _ = render(conversations=[messages], chat_template=source, **variables)
    except MemoryError:
        raise  # `serve` reports it as a limit.
    except Exception as error:  # A template can provoke any.
        return {"error": str(error)[:MAX_ERROR_CHARACTERS] or type(error).__name__}
    if len(prompt) > max_characters:
        return {"error": f"it wrote {len(prompt)} characters, and the limit is {max_characters}"}
    return {"prompt": prompt}


if __name__ == "__main__":
    main()
