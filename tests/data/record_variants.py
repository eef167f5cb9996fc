"""Writes variants.expected.json. Run it in an environment with torch and transformers.

A variant reads a checkpoint with another config, which has no use for some of its tensors.
"""

import json
import shutil
import tempfile
from pathlib import Path

import torch
import transformers

DATA = Path(__file__).parent
GLM = {
    "model_type": "glm_moe_dsa",
    "architectures": ["GlmMoeDsaForCausalLM"],
    "indexer_types": ["full", "shared", "full"],
    "head_dim": 192,
    "n_group": 1,
    "topk_group": 1,
    "rope_theta": None,
    "rope_scaling": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
}
QWEN4_EXP = json.loads((DATA / "qsa-ngram" / "config.json").read_text())["text_config"]


def record(checkpoint, changes, unused):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(DATA / checkpoint, folder, dirs_exist_ok=True)
        config = json.loads((DATA / checkpoint / "config.json").read_text()) | changes
        config = {key: value for key, value in config.items() if value is not None}
        Path(folder, "config.json").write_text(json.dumps(config))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cases = []
    for case in json.loads((DATA / "dsa.expected.json").read_text())[2:4]:
        ids, logprobs = list(case["prompt_ids"]), []
        for _ in range(16):
            best = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
            ids.append(best.indices.item())
            logprobs.append(round(best.values.item(), 6))
        prompt = {key: case[key] for key in ("prompt", "prompt_ids")}
        cases.append(prompt | {"greedy_ids": ids[-16:], "greedy_logprobs": logprobs})
    return {"checkpoint": checkpoint, "changes": changes, "unused": unused, "cases": cases}


torch.set_grad_enabled(False)
variants = {
    "glm": record("dsa", GLM, "layers.1.self_attn.indexer."),
    "qwen4_exp": record("qsa-ngram", {"text_config": QWEN4_EXP | {"ple_layer_ids": []}}, ".ple."),
}
(DATA / "variants.expected.json").write_text(json.dumps(variants) + "\n")
