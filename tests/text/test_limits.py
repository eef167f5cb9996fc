"""Inputs that would take minutes or gigabytes, each in a process that is given neither."""

import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support import NANO

PRELUDE = """
import os, resource, sys
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each of NumPy's threads would reserve memory.
sys.modules["torch"] = None  # So would torch, where it is installed.
resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30, 2 * 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

from dsa_jax.errors import RefusalError
from dsa_jax.text import sandbox
from dsa_jax.text.detokenizer import Detokenizer
from dsa_jax.text.tokenizer import Tokenizer

assert "transformers" not in sys.modules
folder = Path(sys.argv[1])

def report(function, *args, **kwargs):
    try:
        print(function(*args, **kwargs))
    except RefusalError as error:
        print(error)
"""


def run_capped(folder, program):
    """The lines that a program prints. It must print nothing else, such as a banner."""
    source = PRELUDE + textwrap.dedent(program) + "assert 'jax' not in sys.modules"
    result = subprocess.run(
        [sys.executable, "-c", source, folder],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


def test_huge_prompts_stop_strings_and_runs_of_broken_bytes():
    program = """
        tokenizer, text = Tokenizer(folder), "a " * 8_000_000
        report(tokenizer.encode, text, max_model_len=8192)
        report(tokenizer.encode_chat, [{"role": "user", "content": text}], {}, max_model_len=8192)
        for character, stop in [("q", ["q" * 5_000_000]), ("数", [])]:
            detokenizer, shown = Detokenizer(tokenizer, [], stop), 0
            for token_id in tokenizer.encode(character)[:1] * (2000 if stop else 20_000):
                detokenizer.extend([token_id])
                shown = len(detokenizer.stable_text)
            detokenizer.finish()
            print(shown > 0, len(detokenizer.text))
    """
    text, chat, long_stop, broken = run_capped(NANO, program)
    assert "16000000 characters" in text
    assert "max_model_len=8192" in chat
    assert (long_stop, broken) == ("False 2000", "True 20000")


def test_templates_that_hang_or_eat_memory_are_refused_in_any_thread(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((NANO / "tokenizer.json").read_bytes())
    (tmp_path / "chat_template.jinja").write_text(
        "{% if loops %}"
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
        "{% endif %}{{ 'a' * copies }}"
    )
    program = """
        from concurrent.futures import ThreadPoolExecutor

        tokenizer, messages = Tokenizer(folder), [{"role": "user", "content": "Hi"}]
        with ThreadPoolExecutor(1) as thread:
            for kwargs in [{"copies": 10**9}, {"copies": 10**7}, {"loops": True}, {"copies": 1}]:
                sandbox.MAX_CPU_SECONDS = 0.3 if "loops" in kwargs else 5
                thread.submit(report, tokenizer.encode_chat, messages, kwargs).result()
    """
    memory, output, loops, afterwards = run_capped(tmp_path, program)
    failed = f"the chat template of {tmp_path} failed: it"
    assert memory.startswith(f"{failed} needs more than 512 MiB")
    assert output.startswith(f"{failed} wrote 10000000 characters")
    assert loops.startswith(f"{failed} ran for more than 0.3 seconds")
    assert afterwards == "[64]"
