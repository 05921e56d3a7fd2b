import copy

import pytest
import torch
from torch import nn

import tritonexec as tx
from tests.frontends.torch.checks import assert_same
from tritonexec import api
from tritonexec.dynamo import backend


@pytest.fixture(autouse=True)
def executors(monkeypatch):
    """The executors that the backend has made."""
    made, compile = [], api.compile
    monkeypatch.setattr(api, "compile", lambda *a, **k: made.append(compile(*a, **k)) or made[-1])
    yield made
    torch.compiler.reset()


@pytest.mark.core
def test_later_changes_to_the_weights_are_seen(device, executors):
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)).to(device)
    compiled, x = torch.compile(model, backend=backend), torch.randn(3, 4, device=device)
    with torch.no_grad():
        assert_same(compiled(x), model(x))
        model[0].weight.mul_(2)
        model[2].bias = nn.Parameter(torch.ones(2, device=device))
        assert_same(compiled(x), model(x))
    assert len(executors) == 1


def test_gradients_are_refused_when_they_are_asked_for(device):
    model, x = nn.Linear(4, 2).to(device), torch.randn(3, 4, device=device)
    y = torch.compile(model, backend=backend)(x)
    assert_same(y, model(x))
    with pytest.raises(tx.UnsupportedError, match="does not compute gradients"):
        y.relu_().sum().backward()


def test_dynamic_sizes_and_numbers(device, executors):
    def function(x, shift, scale):
        return (x.reshape(x.shape[0], -1).roll(shift, 0) * scale).sum(1) / x.shape[0], x.shape[0] + 1

    compiled = torch.compile(function, backend=backend, dynamic=True)
    for rows, shift, scale in [(5, 2, 0.5), (7, 2, 0.5), (9, 2, 0.5), (6, 3, 0.5), (6, 3, 1.5), (1, 3, 1.5)]:
        x = torch.randn(rows, 2, 3, device=device)
        assert_same(compiled(x, shift, scale), function(x, shift, scale))
        assert len(executors) == 1 or shift != 2


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        row, fresh = x.mul_(2)[1:], x + 1
        head, _ = fresh.split(2)
        torch._dynamo.graph_break()
        row.add_(self.total[1:])
        head.zero_()
        return fresh


def test_writes_reach_buffers_inputs_and_views_across_a_graph_break(device, executors):
    model = Running().to(device)
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend=backend)
    for _ in range(2):
        x = torch.randn(3, device=device)
        twin = x.clone()
        assert_same((compiled(x), x, model.total), (eager(twin), twin, eager.total))
    assert len(executors) >= 2  # Both sides of the break were compiled.


def test_options_and_unsupported_ops_reach_the_caller(device, executors):
    x = torch.ones(2, 2, device=device)
    torch.compile(lambda x: x @ x, backend=backend, options={"precision": "float16"})(x)
    assert executors[0].program.options.precision == "float16"
    with pytest.raises(tx.UnsupportedError, match="polygamma"):
        torch.compile(lambda x: x.polygamma(1), backend=backend)(x)
    with pytest.raises(Exception, match="no options"):
        torch.compile(lambda x: x + 1, backend=backend, options={"fast": True})(x)
