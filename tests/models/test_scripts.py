"""The scripts in `graphs/`, with small random models and with real weights."""

import pytest
import torch

from graphs import generate, sentence_embeddings
from tests.models import zoo


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.long) for name in ("gpt2", "mistral"))]
)
def test_prefill_and_decode_share_a_cache(device, name):
    model, _ = zoo.build(name)
    for weight in model.parameters():  # Large enough for the context to decide each token.
        weight.detach().mul_(10 if weight.ndim == 2 else 1)
    generator = generate.Generator(model, context=12, device=device)
    for length in (5, 3):
        prompt = zoo.tokens(1, length)["input_ids"]
        expected = prompt
        for _ in range(4):
            expected = torch.cat([expected, model(expected).logits[:, -1:].argmax(-1)], 1)
        assert list(generator(prompt, 4)) == expected[0, length:].tolist()
    decode, prefill = generator.decode.state, generator.prefill.state
    assert decode and all(decode[key].data_ptr() == prefill[key].data_ptr() for key in decode)


@pytest.mark.hub
def test_sentence_embeddings(device):
    embeddings, expected = sentence_embeddings.embed(sentence_embeddings.SENTENCES, device=device)
    torch.testing.assert_close(embeddings, expected, rtol=0, atol=1e-5)
    assert embeddings[0] @ embeddings[1] > embeddings[0] @ embeddings[2] + 0.3


@pytest.mark.hub
def test_generation_gives_the_tokens_of_transformers(device):
    _, tokens, expected = generate.generate("What is the capital of France?", 3, device=device)
    assert tokens == expected and len(tokens) == 3
