"""A program that was written against release 0.1.0, and uses all of its public interface.

Never edit it to make a test pass: it stands for users' programs. `recorded.json` holds what it gave
at that release, on a CPU. It was made by running this file there.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import runpy
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import dsa_jax
from dsa_jax import LLM, SamplingParams, SparseConfig, pallas_kernels

DATA = Path(__file__).parents[1] / "data"
NANO, DOMINO = DATA / "nano", DATA / "nano-domino"
SIZES = {
    "dtype": "float32",
    "max_model_len": 512,
    "page_size": 16,
    "num_pages": 32,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
}
SIZE_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
SAMPLING = {
    "n": 2,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.01,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "seed": 7,
    "max_tokens": 6,
    "stop": ["zzz"],
    "stop_token_ids": [3],
    "ignore_eos": True,
}
SAMPLING_FLAGS = [
    f"--{name.replace('_', '-')}={value[0] if isinstance(value, list) else value}"
    for name, value in SAMPLING.items()
    if name != "ignore_eos"
] + ["--ignore-eos"]
PLAN = {
    "top_k": 160,
    "candidate_blocks": 24,
    "block_size": 8,
    "compress_ratio": 1,
    "query_tile": 16,
    "tile_top_k": 176,
    "roles": ["dense", "source", "consumer", "reuse"],
    "dense_below": 0,
    "calibrated_for": "222ece71d2862dc7",
    "method": "standard",  # The changelog's upgrade step.
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8192}
HI = [{"role": "user", "content": "Hi"}]
COMMANDS = "generate", "batch", "calibrate", "convert", "info", "bench"


def greedy(max_tokens=6, **more):
    return SamplingParams(temperature=0, max_tokens=max_tokens, **more)


def plain(results):
    return [dataclasses.asdict(result) for result in results]


def command(*arguments):
    """`python -m dsa_jax` in this process: its status, and what it printed on stdout."""
    stdout = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with (
        mock.patch.object(sys, "argv", ["dsa-jax", *map(str, arguments)]),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(stdout),
    ):
        try:
            runpy.run_module("dsa_jax", run_name="__main__")
        except SystemExit as end:
            return end.code, stdout.buffer.getvalue().decode()


def signatures(folder):
    """Each parameter's place or keyword, and its default."""
    names = {n: getattr(module, n) for module in (dsa_jax, pallas_kernels) for n in module.__all__}
    for method in ("generate", "chat", "stream", "calibrate"):
        names[f"LLM.{method}"] = getattr(LLM, method)
    names |= {
        f"SparseConfig.{method}": getattr(SparseConfig, method) for method in ("save", "load")
    }
    return {
        name: {
            p.name: ["keyword" if p.kind == p.KEYWORD_ONLY else i, repr(p.default)]
            for i, p in enumerate(inspect.signature(value).parameters.values())
        }
        for name, value in names.items()
        if not (isinstance(value, type) and issubclass(value, Exception))
    }


def flags(folder):
    helps = {name: command(name, "--help")[1].partition("Options:")[2] for name in COMMANDS}
    options = {
        name: " ".join(re.findall(r"^  (-.*?)(?:  |$)", x, re.M)) for name, x in helps.items()
    }
    return {
        name: dict.fromkeys(re.findall(r"--?[a-z]+(?:-[a-z]+)*", text), True)
        for name, text in options.items()
    }


def generation(folder):
    llm = LLM(str(NANO), **SIZES, implementation="xla", enable_prefix_caching=True, progress=False)
    sampled = SamplingParams(**SAMPLING, logprobs=2, prompt_logprobs=1)
    variables = {"add_generation_prompt": True}
    prompt = "def main(argv):\n    parser = argparse.ArgumentParser(description=__doc__)\n"
    return {
        "sampled": plain(llm.generate(prompts=["def ", [5, 6, 7]], sampling_params=sampled)),
        "stopped": plain(llm.generate("import ", [greedy(20, stop="\n")])),
        "cached": [plain(llm.generate(prompt, greedy())) for _ in range(2)],
        "chat": plain(llm.chat(messages=HI, sampling_params=greedy(), chat_template_kwargs={})),
        "stream": "".join(
            llm.stream(prompt=HI, sampling_params=greedy(), chat_template_kwargs=variables)
        ),
    }


def keywords(folder):
    split = LLM(
        model=NANO, **SIZES, mesh={"tp": 2}, cp_layout="zigzag", prefill_mesh={"cp": 2},
        prefill_page_size=32, draft=DOMINO, draft_pool_size=16, draft_pool_path="compact",
        rope_scaling=YARN, enable_prefix_caching=False,
    )  # fmt: skip
    return {
        "split": plain(split.generate("def ", greedy(12))),
        "random": plain(LLM(NANO, **SIZES, random_weights=True).generate([1, 2], greedy())),
        "hybrid": plain(LLM(DATA / "hybrid", **SIZES).generate("def ", greedy(logprobs=0))),
    }


def plans(folder):
    SparseConfig(**PLAN).save(path=folder / "plan.json")
    plan = SparseConfig.load(path=folder / "plan.json")
    prompt = np.random.default_rng(0).integers(500, size=400)
    [result] = LLM(NANO, **SIZES, sparse=plan).generate(prompt, greedy(logprobs=0))
    budgets = SparseConfig(top_k=160, candidate_blocks=24)
    budgets.save(folder / "budgets.json")
    llm = LLM(NANO, **SIZES | {"max_model_len": 641, "num_pages": 41}, progress=False)
    calibrated = llm.calibrate(config=budgets, text="x = 1\n" * 999, tokens=640)
    (folder / "text.txt").write_text("x = 1\n" * 999)
    status, _ = command(
        "calibrate", "-m", NANO, "-o", folder / "found.json", f"--text-file={folder / 'text.txt'}",
        "--tokens=640", "--top-k=160", "--candidate-blocks=24", "--compress-ratio=1",
        "--query-tile=16", "--tile-top-k=320", "--dense-below=0", *SIZE_FLAGS,
        "--max-model-len=641", "--num-pages=41",
    )  # fmt: skip
    return {
        "loaded": dataclasses.asdict(plan),
        "round trip": SparseConfig.load(folder / "budgets.json") == budgets,
        "sparse": plain(result.outputs),
        "roles": [calibrated.roles, status, SparseConfig.load(folder / "found.json").roles],
    }


def commands(folder):
    (folder / "prompt.txt").write_text("import ")
    SparseConfig(**PLAN).save(folder / "plan.json")
    converted = command("convert", "--model", NANO, "--output", folder / "converted")
    model = ["--model", folder / "converted", *SIZE_FLAGS]
    status, lines = command(
        "generate", *model, *SAMPLING_FLAGS, "--json", "--logprobs=1", "--prompt-logprobs=0",
        "--prompt-file", folder / "prompt.txt", "--no-progress", "--no-enable-prefix-caching",
        "--no-sparse", "--implementation=xla", "def ",
    )  # fmt: skip
    info = command(
        "info", *model, "--mesh=tp=2", "--cp-layout=zigzag", "--prefill-mesh=cp=2",
        "--prefill-page-size=32", f"--sparse-plan={folder / 'plan.json'}", f"--draft={DOMINO}",
        "--draft-pool-size=16", "--draft-pool-path=gather", f"--rope-scaling={json.dumps(YARN)}",
    )  # fmt: skip
    bench = command(
        "bench", *model, "--prompt-tokens=8", "--max-tokens=32", "--random-weights", "--json"
    )
    chat = ["--chat", "--chat-template-kwargs={}", "--temperature=0", "--max-tokens=6"]
    return {
        "convert": converted[0],
        "generate": [status, list(map(json.loads, lines.splitlines()))],
        "stream": command("generate", *model, *chat, "--stream", "Hi"),
        "info": [
            info[0],
            {line.split()[0]: True for line in info[1].splitlines() if line[0] != " "},
        ],
        "bench": [bench[0], dict.fromkeys(json.loads(bench[1]), True)],
        "mistake": command("generate", *model, "--top-p=2", "Hi"),
    }


def batch(folder):
    top = SIZES | {
        "model": str(NANO), "cp_layout": "interleave", "sparse": False, "draft_pool_size": 2048,
        "draft_pool_path": "auto", "implementation": "xla", "enable_prefix_caching": True,
        "random_weights": False, "progress": False,
    }  # fmt: skip
    tables = {"mesh": {"tp": 1}, "sampling": SAMPLING, "chat_template_kwargs": {"unused": 1}}
    text = "".join(
        heading + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for heading, table in [("", top), *((f"[{n}]\n", x) for n, x in tables.items())]
    )
    (folder / "run.toml").write_text(text)
    neutral = {"stream": False, "store": False, "echo": False, "best_of": 1, "logit_bias": {}}
    neutral |= {"tools": [], "response_format": {"type": "text"}, "user": "u", "metadata": {}}
    chat = {"messages": HI, "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 1}
    chat |= {"chat_template_kwargs": {}, "model": "any", **neutral}
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "b", "prompt": ["def ", [5]], "logprobs": 1, **SAMPLING, "seed": 1},
        {"prompt": ""},
    ]
    (folder / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    status, _ = command("batch", "--config", folder / "run.toml", *files, "--temperature=0.5")
    rows = {}
    for row in map(json.loads, (folder / "out.jsonl").read_text().splitlines()):
        # These name the run, and not its results.
        row["id"] = row["response"]["request_id"] = bool(
            row["id"] and row["response"]["request_id"]
        )
        for name in ("id", "created", "model") if row["response"]["body"] else ():
            row["response"]["body"][name] = bool(row["response"]["body"][name])
        rows[row["custom_id"]] = row
    return {"status": status, "rows": rows}


def kernels(folder):
    rng, k = np.random.default_rng(0), pallas_kernels
    q, pages, values = (
        rng.standard_normal(shape, np.float32)
        for shape in ((2, 2, 8), (4, 16, 1, 8), (4, 16, 1, 8))
    )
    weights, scales = rng.random((2, 2), np.float32), rng.random((4, 16, 1), np.float32)
    table, lengths = np.array([[2, 0, 3]], np.int32), np.array([40, 21], np.int32)
    starts, xla = np.array([3, 0], np.int32), {"implementation": "xla"}
    scoring = {"q": q, "weights": weights, "score": "mass", **xla}
    paged = {"key_pages": pages, "page_table": table, "lengths": lengths, **xla}
    selecting = scoring | paged | {"k": 8, "key_scales": scales, "compress_ratio": 1}
    selecting |= {"keep_first": 1, "keep_last": 2, "memory_budget": 1 << 20, "sum_scores": abs}
    scores = k.paged_scores(**scoring | paged, key_scales=scales)
    source = k.select_source(**selecting, num_blocks=2, publish_rows=np.arange(2, dtype=np.int32))
    assert isinstance(source, k.Selection)
    found = {
        "quantize_fp8": k.quantize_fp8(x=q),
        "index_scores": k.index_scores(
            **scoring, keys=pages[0], key_scales=scales[0], starts=starts, ends=lengths
        ),
        "paged_scores": scores,
        "candidate_scores": k.candidate_scores(
            **scoring | paged, blocks=source.blocks, key_scales=scales
        ),
        "top_k": k.top_k(scores=scores, k=4, starts=starts, ends=lengths, **xla),
        "candidate_blocks": k.candidate_blocks(
            scores=scores, lengths=lengths, num_blocks=2, block_size=8, **xla
        ),
        "select_source": source._asdict(),
        "select_consumer": k.select_consumer(**selecting, blocks=source.blocks)._asdict(),
        "paged_attention": k.paged_attention(q=q, value_pages=values, starts=starts, **paged),
        "selected_attention": k.selected_attention(
            q=q, key_pages=pages, value_pages=values, slots=source.slots, **xla
        ),
    }
    return jax.tree.map(lambda x: np.asarray(x).astype(float).tolist(), found)


PARTS = signatures, flags, generation, keywords, plans, commands, batch, kernels


def run(part):
    """What a part gives, as JSON holds it."""
    with tempfile.TemporaryDirectory() as folder, jax.default_device(jax.devices("cpu")[0]):
        return json.loads(json.dumps(part(Path(folder))))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print(json.dumps({part.__name__: run(part) for part in PARTS}))
