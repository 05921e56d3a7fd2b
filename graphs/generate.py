"""Generates text with a model from the Hugging Face hub: python graphs/generate.py "A prompt"."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import tritonexec as tx

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "What is the capital of France?"}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

generator = tx.TextGenerator(AutoModelForCausalLM.from_pretrained(name), max_length=256)
print(tokenizer.decode(generator.generate(**prompt, max_new_tokens=8)[0]))
