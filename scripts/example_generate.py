"""Completes, chats and streams.

Usage: python scripts/example_generate.py [hub id or folder]
"""

import sys

from dsa_jax import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
llm = LLM(model)
params = SamplingParams(temperature=0, max_tokens=24)

for result in llm.generate(["The capital of France is", "def fibonacci(n):"], params):
    print(f"{result.prompt}{result.outputs[0].text}\n")

question = [{"role": "user", "content": "Why is the sky blue?"}]
for piece in llm.stream(question, params, chat_template_kwargs={"enable_thinking": False}):
    print(piece, end="", flush=True)
print()
