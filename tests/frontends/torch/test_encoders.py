"""A padded position of `nn.TransformerEncoder` holds what eager torch leaves there."""

import copy

import pytest
import torch
from torch import nn

import tritonexec as tx
from tests.frontends.torch.checks import assert_same, on
from tritonexec.dynamo import backend

AT_ENDS, INSIDE = torch.tensor([[[0, 0, 1], [0, 0, 0]], [[0, 0, 1], [0, 1, 0]]]).bool()


def encoder(has_norm):
    layer, norm = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), nn.LayerNorm(4)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer, 1, norm if has_norm else None).eval()


def check(compiled, model, x, device):
    for mask in (AT_ENDS, INSIDE):
        actual = compiled(*on(device, (x, None, mask)))
        assert_same(actual, copy.deepcopy(model).cpu()(x, None, mask), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_norm", [False, True])
@torch.no_grad()
def test_through_compile(device, has_norm):
    model, x = encoder(has_norm).to(device), torch.randn(2, 3, 4)
    check(tx.compile(model, on(device, (x, None, AT_ENDS)), device=device), model, x, device)


@pytest.mark.parametrize("grad", [False, True])
def test_through_torch_compile(device, grad):
    model = encoder(has_norm=True).to(device)
    with torch.set_grad_enabled(grad):
        check(torch.compile(model, backend=backend, fullgraph=True), model, torch.randn(2, 3, 4), device)
    torch.compiler.reset()


@torch.no_grad()
def test_the_backend_leaves_the_encoder_scriptable():
    model, x = encoder(has_norm=True), torch.randn(2, 3, 4)
    assert_same(torch.jit.script(model)(x, None, AT_ENDS), model(x, None, AT_ENDS))
