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
PROMPTS = [
    {key: case[key] for key in ("prompt", "prompt_ids")}
    for case in json.loads((DATA / "dsa.expected.json").read_text())
]
# N-grams stop at an EOS, here also at the last and the first row of a span of 32.
EOS, IDS = QWEN4_EXP["eos_token_id"], PROMPTS[5]["prompt_ids"]
ENDED = [*IDS[:31], EOS, *IDS[32:64], EOS, IDS[65], EOS, EOS, IDS[68], EOS]
WITH_EOS = {"prompt": ENDED, "prompt_ids": ENDED}


def record(checkpoint, changes, unused, prompts=PROMPTS[2:4]):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(DATA / checkpoint, folder, dirs_exist_ok=True)
        config = json.loads((DATA / checkpoint / "config.json").read_text()) | changes
        config = {key: value for key, value in config.items() if value is not None}
        Path(folder, "config.json").write_text(json.dumps(config))
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    cases = []
    for prompt in prompts:
        ids, logprobs = list(prompt["prompt_ids"]), []
        for _ in range(16):
            best = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
            ids.append(best.indices.item())
            logprobs.append(round(best.values.item(), 6))
        cases.append(prompt | {"greedy_ids": ids[-16:], "greedy_logprobs": logprobs})
    return {"checkpoint": checkpoint, "changes": changes, "unused": unused, "cases": cases}


torch.set_grad_enabled(False)
variants = {
    "glm": record("dsa", GLM, "layers.1.self_attn.indexer."),
    "qwen4_exp": record("qsa-ngram", {"text_config": QWEN4_EXP | {"ple_layer_ids": []}}, ".ple."),
    "ngrams": record("qsa-ngram", {}, None, [PROMPTS[0], WITH_EOS]),
}
(DATA / "variants.expected.json").write_text(json.dumps(variants) + "\n")
