"""Programs that the user exported, in memory and in `.pt2` files."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.utils import _pytree as pytree

import tritonexec as tx
from tests.frontends.torch.checks import assert_same, check_calls, input_names

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The given buffer is not writable")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x, extras, gain=1):
        self.total.view(-1)[1:].add_(1)
        extras["tally"].add_(1)
        y = self.norm(self.conv(x + self.total)).unsqueeze(1)
        mixed = nn.functional.scaled_dot_product_attention(y, y, y).softmax(-1)
        return {"mixed": mixed * gain, "rest": (None, 5, nn.functional.layer_norm(x, (3,)))}


def arguments(batch):
    return torch.randn(batch, 2, 3), {"tally": torch.zeros(2)}, 2


@pytest.mark.parametrize("form", ["plain", "strict", "functional", "decomposed", "file"])
def test_every_form_of_a_program_runs(device, tmp_path, form):
    module, shapes = Stateful().eval(), ({0: Dim("batch", max=9)}, {"tally": None}, None)
    source = export(module, arguments(2), dynamic_shapes=shapes, strict=form == "strict")
    if form in ("functional", "decomposed"):
        source = source.run_decompositions({} if form == "functional" else None)
    if form == "file":
        torch.export.save(source, tmp_path / "model.pt2")
        source = tmp_path / "model.pt2"
    ex = tx.compile(source, device=device)
    assert input_names(ex) == ["x", "extras_tally"] and list(ex.state) == ["total"]
    if form == "plain":
        assert [symbol.name for symbol in ex.program.symbols] == ["batch"]
    check_calls(ex, module, [arguments(3), arguments(5)], device, rtol=1e-4, atol=1e-5)
    for refused in (arguments(10), (*arguments(2)[:2], 3)):
        with pytest.raises(tx.BindingError):
            ex(*refused)


class Parity(nn.Module):
    def forward(self, *parts, y):
        return parts[0].sum() + y if (parts[0].shape[0] + y.shape[0]) % 3 == 0 else y


@pytest.mark.parametrize("from_file", [False, True])
def test_guards_are_honoured(device, tmp_path, from_file):
    shapes = {"parts": ({0: Dim.AUTO},), "y": {0: Dim.AUTO}}
    source = export(Parity(), (torch.ones(4),), {"y": torch.ones(5)}, dynamic_shapes=shapes)
    if from_file:
        torch.export.save(source, tmp_path / "parity.pt2")
    ex = tx.compile(tmp_path / "parity.pt2" if from_file else source, device=device)
    assert ex(torch.ones(3), y=torch.ones(3)).tolist() == [4, 4, 4]
    with pytest.raises(tx.BindingError, match="% 3"):
        ex(torch.ones(3), y=torch.ones(4))


def test_a_file_whose_output_class_is_unknown_gives_a_dict(device, tmp_path):
    @dataclasses.dataclass
    class Output:
        logits: torch.Tensor
        loss: torch.Tensor | None = None

    class Model(nn.Module):
        def forward(self, x):
            return Output(x + 1)

    torch.export.register_dataclass(Output, serialized_type_name="elsewhere.Output")
    program = export(Model(), (torch.ones(2),))
    assert type(tx.compile(program, device=device)(torch.ones(2))) is Output
    torch.export.save(program, tmp_path / "model.pt2")
    pytree._deregister_pytree_node(Output)
    assert_same(
        tx.compile(tmp_path / "model.pt2", device=device)(torch.ones(2)), {"logits": torch.full((2,), 2.0)}
    )


def test_a_damaged_file_is_refused(device, tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(export(nn.ReLU(), (torch.ones(2),)), path)
    whole = path.read_bytes()
    torch.save({"weight": torch.ones(2)}, path)
    for content in (path.read_bytes(), whole[: len(whole) // 2], b""):
        path.write_bytes(content)
        with pytest.raises(tx.GraphError, match=r"model\.pt2"):
            tx.compile(path, device=device)
