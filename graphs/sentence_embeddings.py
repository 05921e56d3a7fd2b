"""Sentence embeddings with a model from the Hugging Face hub, for any batch size and length.

    python graphs/sentence_embeddings.py
    python graphs/sentence_embeddings.py "A first sentence." "And a second."

The encoder, the pooling and the normalisation are one graph. The result is checked against eager torch.
"""

import argparse
import sys

import torch
from torch.export import Dim
from transformers import AutoModel, AutoTokenizer

import tritonexec as tx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is napping.", "Markets fell sharply."]
MAX_LENGTH = 256


class Embedder(torch.nn.Module):
    """The mean of the encoder's outputs over the tokens that are not padding, scaled to length 1."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        hidden = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return torch.nn.functional.normalize((hidden * attention_mask.unsqueeze(-1)).sum(1), dim=-1)


def compile_embedder(embedder, device=None):
    example = torch.ones(2, 8, dtype=torch.int64)
    sizes = {0: Dim("batch", min=1, max=1024), 1: Dim("length", min=1, max=MAX_LENGTH)}
    return tx.compile(embedder, (example, example), dynamic_shapes=(sizes, sizes), device=device)


def embed(sentences, model=MODEL, device=None):
    """The embeddings from tritonexec, and from eager torch."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    embedder = Embedder(AutoModel.from_pretrained(model, dtype=torch.float32)).eval()
    batch = tokenizer(sentences, padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
    inputs = batch["input_ids"], batch["attention_mask"]
    with torch.no_grad():
        return compile_embedder(embedder, device)(*inputs).cpu(), embedder(*inputs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--device", help="cuda[:n], or cpu for the interpreter")
    arguments = parser.parse_args()

    embeddings, expected = embed(arguments.sentences, arguments.model, arguments.device)
    print("Similarity to the first sentence:")
    for sentence, similarity in zip(arguments.sentences, embeddings @ embeddings[0]):
        print(f"  {similarity:6.3f}  {sentence}")
    error = (embeddings - expected).abs().max()
    print(f"Largest difference from eager torch: {error:.1e}")
    sys.exit(0 if error < 1e-4 else 1)


if __name__ == "__main__":
    main()
