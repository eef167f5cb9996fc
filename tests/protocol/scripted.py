"""Chats whose model writes what a test tells it to, read whole and as a stream."""

import copy
import itertools
import json
import os
from pathlib import Path

from dsa_jax.outputs import CompletionOutput, RequestOutput
from dsa_jax.protocol.chat import ChatReply, ChatRequest
from dsa_jax.protocol.requests import RequestDefaults
from dsa_jax.text.detokenizer import Detokenizer

HI = [{"role": "user", "content": "Hi"}]
SPELT = "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}"  # In a script, a "<" that starts no token.
PARAMETERS = {
    "path": {"type": "string"},
    "lines": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": [1, 2]},
    "tree": {"$ref": "#/$defs/Tree"},
    "loop": {"$ref": "#/properties/loop"},
    "untyped": {},
}
READ = {"type": "object", "properties": PARAMETERS, "$defs": {"Tree": {"properties": {}}}}
TOOLS = [
    {"type": "function", "function": {"name": "read", "parameters": READ}},
    {"type": "function", "function": {"name": "delete_all"}},
]


def template(call):
    """A template that writes calls so. Like Qwen3.6's, it opens `<think>` and has one system."""
    return (
        "{% for m in messages %}"
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls %}{% set f = call.function %}"
        f"<tool_call>{call}</tool_call>"
        "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n"
        "{% if enable_thinking is false %}\n</think>\n\n{% endif %}{% endif %}"
    )


EACH = "{% for k, v in f.arguments | items %}"
TEMPLATES = {
    "JSON": template('\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'),
    "XML": template(
        f"\n<function={{{{ f.name }}}}>\n{EACH}<parameter={{{{ k }}}}>\n{{{{ v }}}}\n"
        "</parameter>\n{% endfor %}</function>\n"
    ),
    "GLM": template(
        f"{{{{ f.name }}}}{EACH}<arg_key>{{{{ k }}}}</arg_key><arg_value>{{{{ v }}}}</arg_value>"
        "{% endfor %}"
    ),
}
if folder := os.environ.get("DSA_JAX_TEST_PUBLISHED"):
    paths = sorted(Path(folder).glob("*/chat_template.jinja"), reverse=True)
    names = {path.read_text(): path.parent.name for path in paths}  # Models share templates.
    TEMPLATES |= {name: source for source, name in names.items()}


def json_call(name="read", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name="read", **arguments):
    body = "".join(f"<parameter={k}>\n{_bare(x)}\n</parameter>\n" for k, x in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def glm_call(name="read", **arguments):
    pairs = [
        f"<arg_key>{k}</arg_key><arg_value>{_bare(x)}</arg_value>" for k, x in arguments.items()
    ]
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


FORMATS = {"JSON": json_call, "XML": xml_call, "GLM": glm_call}


def _bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def with_template(processor, source):
    processor = copy.copy(processor)
    processor.tokenizer = processor.tokenizer.with_chat_template(source)
    return processor


class Chat:
    """One request, whose reply can be scripted again and again."""

    def __init__(self, processor, messages=HI, **body):
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.body = ChatRequest.from_body({"messages": messages, **body})
        [self.request] = self.body.to_engine_requests(processor, RequestDefaults(), clip=True)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.request.prompt_token_ids, skip_special_tokens=False)

    def tokens(self, script):
        first, *rest = map(self.tokenizer.encode, script.split(SPELT))
        return first + [i for ids in rest for i in self.tokenizer.encode("<") + ids]

    def reply(self, script, reason="stop", steps=(1,)):
        """The plain reply's choice, once a stream has added up to it.

        The stream gets its tokens so many at a time as `steps` says, in turn.
        """
        tokens = self.tokens(script)
        [choice] = self._reply().response(self._results(tokens, reason)).model_dump()["choices"]
        total = {}
        for delta in self.stream(tokens, reason, steps):
            assert total.get("finish_reason") is None
            merge(total, delta)
        assert without_blanks(total["delta"]) == without_blanks(choice["message"]), script
        assert total["finish_reason"] == choice["finish_reason"]
        return choice

    def stream(self, tokens, reason, steps=(1,)):
        """The choice of each chunk. Without a `reason`, the output is still growing."""
        reply, text, end = self._reply(), self._detokenizer(), 0
        for step in itertools.cycle(steps):
            text.extend(tokens[end : end + step])
            end += step
            is_last = end > len(tokens)
            if is_last and reason:
                text.finish()
            results = self._as_results(text.text, tokens[:end], reason if is_last else None)
            yield from (chunk.model_dump()["choices"][0] for chunk in reply.chunks(results))
            if is_last:
                return

    def _reply(self):
        return ChatReply(self.body, self.processor, RequestDefaults(), request_id="1", model="m")

    def _detokenizer(self):
        skips = self.request.params.skip_special_tokens
        return Detokenizer(self.tokenizer, [], [], skip_special_tokens=skips)

    def _results(self, tokens, reason):
        text = self._detokenizer()
        text.extend(tokens)
        text.finish()
        return self._as_results(text.text, tokens, reason)

    def _as_results(self, text, tokens, reason):
        outputs = [CompletionOutput(0, text, tokens, None, reason, None)]
        ids = self.request.prompt_token_ids
        return [RequestOutput(None, ids, None, outputs, 0, finished=reason is not None)]


def calls_of(choice):
    """Each call's name, and its arguments as JSON text."""
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    return [(call["name"], call["arguments"]) for call in calls]


def parts_of(choice):
    """The reasoning, the content, and each call's name and parsed arguments."""
    calls = [(name, json.loads(arguments)) for name, arguments in calls_of(choice)]
    return choice["message"]["reasoning"], choice["message"]["content"], calls


def merge(total, delta):
    """Adds a chunk's choice to the earlier ones, as a client does."""
    for name, value in delta.items():
        if name == "tool_calls":
            for part in value:
                calls = total.setdefault(name, [])
                calls += [{}] * (part["index"] == len(calls))
                merge(calls[part.pop("index")], part)
        elif isinstance(value, dict):
            total[name] = total.get(name) or {}
            merge(total[name], value)
        elif name == "index" or total.get(name) is None:
            total[name] = value
        elif value is not None:
            total[name] += value  # A second role, id or finish reason would show here.


def without_blanks(fields):
    return {name: value for name, value in fields.items() if value not in (None, "")}
