"""The passes find their patterns in models as `transformers` writes them."""

import pytest
import torch

from tests.compiler.passes.support import error, nodes_of
from tritonexec.compiler.passes import optimise
from tritonexec.frontends import to_graph
from tritonexec.ir.primitives import Attention, Gather, Matmul, Scan
from tritonexec.ir.primitives.reference import evaluate

pytestmark = pytest.mark.long


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids)[0]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    ("kind", "causal", "matmuls"), [("bert", False, 4), ("gpt2", True, 4), ("llama", True, 5)]
)
def test_a_transformer_of_any_length(kind, causal, matmuls, attention):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
    config = hf.AutoConfig.for_model(kind, vocab_size=99, use_cache=False, **sizes)
    model = FirstOutput(hf.AutoModel.from_config(config, attn_implementation=attention)).eval()
    example, ids = torch.randint(99, (2, 9)), torch.randint(99, (2, 20))
    graph = optimise(to_graph(model, (example,), [{1: torch.export.Dim("n", max=256)}]))

    assert [(node.op.causal, len(node.inputs)) for node in nodes_of(graph, Attention)] == [(causal, 3)]
    assert [len(nodes_of(graph, kind)) for kind in (Matmul, Gather, Scan)] == [matmuls, 1, 0]
    assert error(evaluate(graph, [ids])[0], model(ids)) < 1e-5
