import json
import shutil
import signal

import pytest

from tests.entrypoints.server.process import KEY, MAX_QUEUED, Server
from tests.support import NANO, SMALL_FLAGS

# Like Qwen's in what the server looks for, and short enough for nano's context.
TEMPLATE = """\
{% if tools %}Use <tool_call> for {{ tools | map(attribute='function.name') | join(', ') }}
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.reasoning_content }}{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% if think == 'open' %}<think>
{% elif think == 'closed' %}<think>

</think>

{% endif %}{% endif %}"""


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One process for most tests. It must end cleanly, with nothing of a request in its log."""
    folder = tmp_path_factory.mktemp("server")
    model = shutil.copytree(NANO, folder / "model", copy_function=shutil.copyfile)
    (folder / "own.jinja").write_text(TEMPLATE)
    generation = json.loads((model / "generation_config.json").read_text())
    (model / "generation_config.json").write_text(json.dumps(generation | {"temperature": 0}))
    settings = 'model = "model"\nchat_template = "own.jinja"\n[sampling]\nmax_tokens = 200\n'
    (folder / "serve.toml").write_text(settings)
    flags = [f"--config={folder / 'serve.toml'}", f"--max-queued-requests={MAX_QUEUED}"]
    flags += ["--served-model-name=nano", "--served-model-name=tiny", *SMALL_FLAGS]
    module = "tests.entrypoints.server.staged"
    with Server(folder / "log", flags, module, DSA_JAX_API_KEY=KEY, JAX_NUM_CPU_DEVICES="8") as own:
        own.connect()
        yield own
        own.process.send_signal(signal.SIGTERM)
        assert own.process.wait(60) == 0
        log = own.log.read_text()
        assert not any(text in log for text in (KEY, "SAY[", "secret", "met a bug")), log


@pytest.fixture
def client(server):
    yield server.client
    server.wait_until_idle()
