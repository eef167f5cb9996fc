"""Writes smollm2.expected.json. Run it in an environment with torch and transformers."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Why is the sky blue?", "Write a haiku about winter.", "Übersetze: 你好 🙂"]

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
cases = []
for question in QUESTIONS:
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    size = prompt["input_ids"].shape[1]
    ids = model.generate(**prompt, do_sample=False, max_new_tokens=32)[0].tolist()
    text = tokenizer.decode(ids[size:], skip_special_tokens=True)
    cases.append(
        {"messages": messages, "prompt_ids": ids[:size], "greedy_ids": ids[size:], "text": text}
    )
record = {"model": MODEL, "transformers": transformers.__version__, "cases": cases}
Path(__file__).with_name("smollm2.expected.json").write_text(json.dumps(record) + "\n")
