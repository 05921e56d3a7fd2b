"""Greedy text generation with a KV cache, on a causal language model from the Hugging Face hub.

    python graphs/generate.py "What is the capital of France?" --tokens 8
    python graphs/generate.py "Once upon a time" --model distilbert/distilgpt2

A prefill and a decode executor share one set of weights and one cache. The decode executor's output is
bound to its own input, so each step is one replay. The tokens are checked against `transformers`.
"""

import argparse
import inspect
import sys
import warnings

import torch
from torch.export import Dim
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache, StaticLayer

import tritonexec as tx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class NextToken(torch.nn.Module):
    """Appends tokens to the cache, which counts its own length, and picks the likeliest next one."""

    def __init__(self, model, context):
        super().__init__()
        config = model.config
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        self.model, self.cache = model, StaticCache(config=config, max_cache_len=context)
        # A sliding layer counts its length in Python, which a graph cannot follow. A full one counts in a
        # tensor, and the model's mask still hides what lies outside the window.
        self.cache.layers = [
            StaticLayer(context) if getattr(layer, "is_sliding", False) else layer
            for layer in self.cache.layers
        ]
        self.cache.early_initialization(
            1, getattr(config, "num_key_value_heads", heads), size, model.dtype, model.device
        )
        self.keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )

    def forward(self, tokens):
        result = self.model(tokens, use_cache=True, logits_to_keep=1, **{self.keyword: self.cache})
        return result.logits.argmax(-1)


class Generator:
    def __init__(self, model, context, device=None):
        step, self.context = NextToken(model, context).eval(), context
        example, length = torch.zeros(1, 2, dtype=torch.int64), Dim("length", min=1, max=context - 1)
        with warnings.catch_warnings():
            # Any other state that the graph would not keep means wrong tokens.
            warnings.filterwarnings("error", "the source changes the Python state")
            self.decode = tx.compile(step, (example[:, :1],), device=device)
            self.prefill = tx.compile(step, (example,), dynamic_shapes=({1: length},), share=self.decode)

    def __call__(self, prompt, count, stop=()):
        """Yields up to `count` tokens that follow `prompt`, a tensor of shape `[1, length]`."""
        if prompt.shape[1] + count > self.context:
            raise ValueError(f"the cache holds {self.context} tokens")
        self.decode.reset_state()
        token = self.prefill(prompt)
        self.decode.set_input_zero_copy("tokens", token)
        self.decode.set_output_zero_copy(0, token)
        for step in range(count):
            if step:
                self.decode.run()
            yield (chosen := int(token))
            if chosen in stop:
                return


def generate(prompt, count, name=MODEL, device=None):
    """The tokenizer, the tokens from tritonexec, and the tokens from `transformers`."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    batch = tokenizer(prompt, return_tensors="pt")
    length, end = batch["input_ids"].shape[1], tokenizer.eos_token_id
    tokens = list(Generator(model, length + count + 2, device)(batch["input_ids"], count, stop=[end]))
    expected = model.generate(
        **batch, max_new_tokens=count, do_sample=False, eos_token_id=end, pad_token_id=end
    )
    return tokenizer, tokens, expected[0, length:].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=8, help="the most to generate")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", help="cuda[:n], or cpu for the interpreter")
    arguments = parser.parse_args()

    tokenizer, tokens, expected = generate(
        arguments.prompt, arguments.tokens, arguments.model, arguments.device
    )
    print(tokenizer.decode(tokens, skip_special_tokens=True))
    if tokens != expected:
        sys.exit(f"transformers gives other tokens: {tokenizer.decode(expected)!r}")
    print(f"All {len(tokens)} tokens are those that transformers gives.")


if __name__ == "__main__":
    main()
