"""From `tx.build`, through a file and the CUDA graph, to the PTX. Only the GPU itself is faked."""

import os
import tempfile

import pytest
import torch
from torch.export import Dim

import tritonexec as tx
from tests.models import zoo
from tests.models.accuracy import error
from tritonexec.backends.triton import pipeline

PATCH = "cuGraphExecKernelNodeSetParams"


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state


def deployed(module, gpu, tmp_path, monkeypatch):
    """The module as another machine gets it: from a file, with no compiler."""
    example, lengths = zoo.tokens(2, 12), {1: Dim("length", max=32)}
    path, shapes = tmp_path / "model.tx", dict.fromkeys(example, lengths)
    tx.build(module, example, dynamic_shapes=shapes, target="sm_90").save(path)
    monkeypatch.setenv("TRITONEXEC_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(pipeline, "compile_requests", None)
    return tx.load(path, gpu.device)


def check_queued_calls(ex, gpu, calls, expected, tolerance):
    results = [ex(*map(gpu, inputs.values())) for inputs in calls]
    ex.synchronize()
    for result, wanted in zip(results, expected, strict=True):
        assert error(result.as_subclass(torch.Tensor), wanted) < tolerance
    assert (
        gpu.counts["cuGraphLaunch"] == len(calls) and gpu.counts[PATCH] and not gpu.counts["cuLaunchKernelEx"]
    )
    assert any(node.dependent for node in gpu.driver.launched)


@pytest.mark.core
@torch.no_grad()
def test_a_small_bert(emulated_gpu, tmp_path, monkeypatch):
    module, calls = Encoder(zoo.build("bert")[0]), [zoo.tokens(2, length) for length in (12, 12, 9)]
    ex = deployed(module, emulated_gpu, tmp_path, monkeypatch)
    check_queued_calls(ex, emulated_gpu, calls, [module(**each) for each in calls], 1e-5)


@pytest.mark.hub
@torch.no_grad()
def test_minilm_with_its_real_weights(emulated_gpu, tmp_path, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, module = (
        zoo.hf.AutoTokenizer.from_pretrained(name),
        Encoder(zoo.hf.AutoModel.from_pretrained(name)),
    )
    texts = [
        ["A cat sleeps on the warm windowsill.", "Stocks fell."],
        ["It rains.", "The kernels run on a CPU here."],
    ]
    encoded = [tokenizer(pair, padding="max_length", max_length=13, return_tensors="pt") for pair in texts]
    calls = [{key: each[key] for key in ("input_ids", "attention_mask")} for each in encoded]
    expected = [module.eval()(**each) for each in calls]
    ex = deployed(module.half(), emulated_gpu, tmp_path, monkeypatch)
    check_queued_calls(ex, emulated_gpu, calls, expected, 5e-3)


def test_a_saved_file_names_no_folder_of_this_machine(tmp_path):
    g = tx.GraphBuilder()
    tx.build(g.build(g.input("x", (4, 100)).softmax(-1)), target="sm_90").save(tmp_path / "model.tx")
    content = (tmp_path / "model.tx").read_bytes()
    assert b"standard.py" in content
    for folder in (*pipeline.triton.__path__, *tx.__path__, tempfile.gettempdir() + "/", os.getcwd()):
        assert folder.encode() not in content
