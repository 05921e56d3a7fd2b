"""The scripts in `graphs/`, with small random models and with real weights."""

import pytest
import torch

from graphs import sentence_embeddings


@pytest.mark.hub
def test_sentence_embeddings(device):
    embeddings, expected = sentence_embeddings.embed(sentence_embeddings.SENTENCES, device=device)
    torch.testing.assert_close(embeddings, expected, rtol=0, atol=1e-5)
    assert embeddings[0] @ embeddings[1] > embeddings[0] @ embeddings[2] + 0.3
