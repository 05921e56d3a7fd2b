"""Models as torch's exporters write them, and as they are published."""

import warnings

import pytest
import torch

import tritonexec as tx
from tests.frontends.onnx.models import assert_agrees, integers
from tests.models import zoo
from tritonexec.cli import main


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        uncached = {"use_cache": False} if "input_ids" in self.names else {}
        return self.model(**dict(zip(self.names, tensors)), **uncached)[0]


def export(name, path, dynamic, **options):
    """Writes the model, and gives calls with what eager torch returns for them."""
    pytest.importorskip("onnxscript")
    module, make_inputs = zoo.build(name)
    inputs = make_inputs()
    axes = {0: "batch"} if name == "resnet" else {0: "batch", 1: "length"}
    if dynamic and options.get("dynamo", True):
        options["dynamic_shapes"] = ((axes,) * len(inputs),)
    elif dynamic:
        options["dynamic_axes"] = dict.fromkeys(inputs, axes)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrapped = FirstOutput(module, list(inputs)).eval()
        torch.onnx.export(
            wrapped, tuple(inputs.values()), path, input_names=list(inputs), verbose=False, **options
        )
    calls = [make_inputs()]
    if dynamic:
        calls += (
            [{"x": torch.randn(3, 3, 32, 32)}] if name == "resnet" else [zoo.tokens(3, 12), zoo.tokens(1, 1)]
        )
    with torch.no_grad():
        return [(tuple(call.values()), wrapped(*call.values())) for call in calls]


EXPORTS = {
    "static": (False, {}),
    "dynamic": (True, {}),
    "opset23": (True, {"opset_version": 23}),
    "torchscript": (True, {"opset_version": 14, "dynamo": False}),
}


@pytest.mark.long
@pytest.mark.parametrize("way", EXPORTS)
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "resnet"])
def test_exported_models(name, way, tmp_path, device):
    dynamic, options = EXPORTS[way]
    path = tmp_path / "model.onnx"
    calls = export(name, path, dynamic, **options)
    assert isinstance(tx.load_graph(path), tx.Graph), "one graph should serve all sizes"
    ex = tx.compile(path, device=device)
    for inputs, expected in calls:
        torch.testing.assert_close(ex(*inputs).cpu(), expected, rtol=1e-4, atol=1e-4)
    if not dynamic:
        assert not main(["run", str(path), "--device", device])


class Decoder(torch.nn.Module):
    """One step of generation, with the cache as inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, keys, values):
        cache = zoo.hf.DynamicCache()
        cache.update(keys, values, 0)
        result = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, cache.layers[0].keys, cache.layers[0].values


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_decoder_whose_cache_grows(tmp_path, device):
    decoder, path = Decoder(zoo.build("llama")[0]).eval(), tmp_path / "decoder.onnx"

    def step(batch, past, length):
        positions = torch.arange(past, past + length).repeat(batch, 1)
        mask = torch.ones(batch, past + length, dtype=torch.int64)
        return zoo.tokens(batch, length)["input_ids"], mask, positions, *torch.randn(2, batch, 1, past, 16)

    new, cached = {0: "batch", 1: "length"}, {0: "batch", 2: "past"}
    axes = {"ids": new, "mask": {0: "batch", 1: "total"}, "positions": new, "keys": cached, "values": cached}
    torch.onnx.export(decoder, step(2, 3, 4), path, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    assert isinstance(tx.load_graph(path), tx.Graph), "one graph should serve all sizes"
    ex = tx.compile(path, device=device)
    for inputs in (step(1, 0, 5), step(1, 5, 1), step(3, 6, 2)):
        with torch.no_grad():
            torch.testing.assert_close(
                [each.cpu() for each in ex(*inputs)], decoder(*inputs), rtol=1e-4, atol=1e-4
            )


@pytest.mark.hub
def test_published_minilm(device):
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    def sentences(batch, length):
        ids = torch.randint(1000, 30000, (batch, length)).numpy()
        mask = integers(*([1] * (length - row) + [0] * row for row in range(batch)))
        return ids, mask, ids % 2

    ex = assert_agrees(path, device, sentences(1, 1), sentences(1, 9), sentences(3, 5), tolerance=5e-5)
    assert all(len(plan.launches) <= 50 for plan in ex.program.plans)
    with pytest.raises(tx.BindingError, match="512"):
        ex(*sentences(1, 513))
