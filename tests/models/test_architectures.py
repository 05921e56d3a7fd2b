import copy
import json
import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import tritonexec as tx
from tests.models import zoo
from tests.models.accuracy import as_dtype, assert_accurate, on_device
from tritonexec.frontends.torch import from_torch

long = pytest.mark.long


def check(name, device, dtype=torch.float32):
    module, make_inputs = zoo.build(name)
    ex = tx.compile(module.to(dtype), as_dtype(dtype, make_inputs()), device=device)
    inputs = as_dtype(dtype, make_inputs())
    assert_accurate(ex(**inputs), module, **inputs)


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float16, marks=pytest.mark.core),
        pytest.param(torch.bfloat16, marks=long),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", zoo.REQUIRED)
def test_main_models(device, name, dtype):
    check(name, device, dtype)


@pytest.mark.parametrize(
    "name", [*zoo.REQUIRED, *(pytest.param(each, marks=long) for each in [*zoo.OTHERS][::4])]
)
def test_as_a_user_runs_them(device, name, monkeypatch):
    """With weights and inputs on the device, and no poisoning, so that a call is one graph replay."""
    monkeypatch.delenv("TRITONEXEC_CHECK_MEMORY")
    module, make_inputs = zoo.build(name)
    ex = tx.compile(copy.deepcopy(module).to(device), on_device(device, make_inputs()), device=device)
    calls = [make_inputs() for _ in range(3)]
    results = [ex(**on_device(device, inputs)) for inputs in calls]
    for result, inputs in zip(results, calls):
        assert_accurate(result, module, **inputs)


@long
@pytest.mark.parametrize("name", zoo.OTHERS)
def test_other_models(device, name):
    check(name, device)


@pytest.mark.parametrize(
    "name", ["bert", pytest.param("gpt2", marks=long), pytest.param("llama", marks=long)]
)
@pytest.mark.parametrize("named", [True, pytest.param(False, marks=long)], ids=["named", "automatic"])
def test_any_batch_and_length(device, name, named):
    module, _ = zoo.build(name)
    sizes = {0: Dim("batch", max=8), 1: Dim("length", max=32)} if named else {0: Dim.AUTO, 1: Dim.AUTO}
    example = zoo.tokens()
    ex = tx.compile(module, example, dynamic_shapes=dict.fromkeys(example, sizes), device=device)
    for batch, length in [(3, 5), (2, 13), (1, 20), (1, 1)]:
        inputs = zoo.tokens(batch, length)
        assert_accurate(ex(**inputs), module, **inputs)
    assert len(ex.program.plans) == 3


@long
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The given buffer is not writable")
def test_a_dynamic_file_serves_size_one(device, tmp_path):
    module, example, inputs = zoo.build("bert")[0], zoo.tokens(), zoo.tokens(1, 1)
    shapes = {name: {0: Dim.DYNAMIC, 1: Dim.DYNAMIC} for name in example}
    torch.export.save(torch.export.export(module, (), example, dynamic_shapes=shapes), tmp_path / "bert.pt2")
    assert_accurate(tx.compile(tmp_path / "bert.pt2", device=device)(**inputs), module, **inputs)


def test_a_layer_reached_through_a_slice_keeps_its_name():
    module, make_inputs = zoo.build("llama")
    graph = from_torch(module, make_inputs(), device_names=("model.layers.0.mlp", "model.layers"))
    assert {node.device for node in graph.nodes if node.origin.op == "silu"} == {"model.layers.0.mlp"}
    assert {node.device for node in graph.nodes if "attention" in node.origin.op} == {"model.layers"}


OPEN_FILE = """
import json, sys, torch, tritonexec as tx
result = tx.load(sys.argv[1], sys.argv[2])(torch.tensor([[4, 5, 6]]))
assert type(result) is dict and "transformers" not in sys.modules
print(json.dumps(result["pooler_output"].tolist()))
"""


@long
def test_output_classes_come_back_where_their_library_is_imported(device, tmp_path):
    module, ids, path = zoo.build("bert")[0], torch.tensor([[4, 5, 6]]), tmp_path / "bert.tx"
    tx.compile(module, (ids,), device=device).save(path)
    assert_accurate(tx.load(path, device)(ids), module, ids)
    printed = subprocess.check_output([sys.executable, "-c", OPEN_FILE, path, device])
    torch.testing.assert_close(torch.tensor(json.loads(printed)), module(ids).pooler_output)
