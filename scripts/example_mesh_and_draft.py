"""Decodes with a draft, over two devices if there are two.

Usage: python scripts/example_mesh_and_draft.py [MODEL DRAFT]
"""

import sys

import jax

from dsa_jax import LLM, SamplingParams

model, draft = sys.argv[1:] or ("Qwen/Qwen3-8B", "Huang2020/Qwen3-8B-Domino-b16")
tp = min(jax.device_count(), 2)
llm = LLM(model, draft=draft, mesh={"tp": tp}, max_model_len=1024, max_num_seqs=4)
[result] = llm.chat(
    [{"role": "user", "content": "Write a Python function that tests for primes."}],
    SamplingParams(temperature=0, max_tokens=128),
    chat_template_kwargs={"enable_thinking": False},  # The Qwen3 drafts were trained without it.
)
print(result.outputs[0].text)
if accepted := result.metrics.accepted:
    print(f"{1 + sum(accepted) / len(accepted):.2f} tokens a round, on {tp} devices")
