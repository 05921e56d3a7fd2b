"""Under `torch.autocast`, both ways in give eager's dtypes and values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import tritonexec as tx
from tests.frontends.torch.checks import assert_same, on
from tritonexec.dynamo import backend

ENTRIES = ("tx.compile", "torch.compile")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def compiled(entry, source, inputs, device):
    if entry == "tx.compile":
        return tx.compile(source, inputs, device=device)
    return torch.compile(source, backend=backend, fullgraph=True, options={"fallback": False})


def check(entry, source, inputs, device, dtype=torch.bfloat16, **tolerances):
    inputs = on(device, inputs)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=dtype is not None):
        actual = compiled(entry, source, inputs, device)(*inputs)
        assert_same(actual, source(*inputs), **tolerances)
    return actual


def whole(*shape):
    """Integers that a half type rounds, and whose sums and products float32 holds exactly."""
    return torch.randint(-600, 600, shape).float()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_disabled_block_keeps_float32(device, entry):
    def rotary(frequencies, positions):
        with torch.autocast(positions.device.type, enabled=False):
            return (frequencies[:, None] @ positions[None]).cos()

    inputs = torch.tensor([1.0, 0.3, 0.01]), torch.arange(1000.0, 1007)
    assert check(entry, rotary, inputs, device).dtype == torch.float32


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("around", [None, torch.bfloat16])
def test_blocks_nest(device, entry, around):
    def nested(x, w):
        kind, written = x.device.type, torch.zeros_like(x)
        results = [x @ w]
        with torch.autocast(kind, torch.float16):
            results.append(x / 64 @ w)
            with torch.autocast(kind, enabled=False):
                results.append(x @ w)
                with torch.autocast(kind, torch.bfloat16):
                    written.copy_(x @ w)
                results.append(w @ x)
            results.append(w / 64 @ x)
        return *results, w @ x, written

    check(entry, nested, (whole(4, 4), whole(4, 4)), device, around, rtol=0, atol=0)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_loss_is_computed_in_float32(device, entry):
    inputs = torch.tensor([300.0]).half(), torch.zeros(1).half()
    assert check(entry, lambda x, y: F.mse_loss(x, y), inputs, device, torch.float16) == 90_000


def many_ops(x, w):
    """Ops of each of autocast's policies, and ops that only call such ones."""
    low, image = x.bfloat16(), x.bfloat16().reshape(1, 1, 4, 4)
    return (
        F.linear(x, w, w[0]),
        F.conv1d(x[None], w[:, :, None]),
        torch.einsum("ij,jk->ik", x, w),
        torch.tensordot(x, w, 1),
        torch.addmm(x, low, w),
        F.prelu(x, w[0]),
        F.l1_loss(low, low.T),
        F.smooth_l1_loss(low, low.T),
        F.nll_loss(low, torch.arange(4, device=x.device)),
        torch.cdist(low, low + 1),
        F.pad(image, (1, 1, 1, 1), "reflect"),
        F.interpolate(image, scale_factor=2.0, mode="bilinear"),
        F.layer_norm(low, (4,)),
        (low / 64).softmax(1),
        low.sum(1),
        low.cumsum(1),
        low.prod(1),
        low.norm(dim=1),
        low**2,
        torch.addcmul(low, x, low),
        torch.cat([low, x]),
        low.T.reshape(-1) * 3,
    )


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_op_is_cast_as_in_eager_torch(device, entry):
    check(entry, many_ops, (whole(4, 4), whole(4, 4)), device)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize(
    "axes", [None, pytest.param({0: Dim.DYNAMIC}, marks=pytest.mark.long)], ids=["static", "dynamic"]
)
def test_recurrent_layers(device, kind, axes):
    layer, x = kind(4, 4), torch.randn(3, 4)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        if device == "cuda" and isinstance(layer, nn.RNNBase):  # cuDNN's autocast knows only float16.
            expected = pytree.tree_map(torch.Tensor.half, layer(x))
        else:
            expected = layer.to(device)(x.to(device))
        ex = tx.compile(layer.to(device), (x.to(device),), dynamic_shapes=axes and [axes], device=device)
        assert_same(ex(x.to(device)), expected, rtol=0.02, atol=0.02)


def test_vmap(device):
    def function(x, w):
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ w
        return exact, torch.vmap(lambda row: row @ w)(x)

    check("tx.compile", function, (whole(4, 4), whole(4, 4)), device)
    with pytest.raises(tx.UnsupportedError, match="loses the autocast"):
        check("tx.compile", lambda x, w: (function(x, w), x.matrix_power(2)), (whole(4, 4),) * 2, device)


def test_a_call_under_another_autocast_is_refused(device):
    x, w = on(device, (whole(4, 4), whole(4, 4)))
    plain, unaffected = (tx.compile(each, (x, w), device=device) for each in (torch.mm, torch.add))
    assert_same(plain(x, w), x @ w)
    with torch.autocast(device, torch.bfloat16):
        low, expected = tx.compile(torch.mm, (x, w), device=device), x @ w
        assert_same([low(x, w), low(x, w), unaffected(x, w)], [expected, expected, x + w])
        with pytest.raises(tx.BindingError, match="bfloat16 autocast"):
            plain(x, w)
    with torch.autocast(device, torch.float16), pytest.raises(tx.BindingError, match="float16 autocast"):
        low(x, w)
    assert_same(low(x, w), expected)


def test_constants_are_folded_in_their_own_dtype(device):
    w = whole(4, 4).to(device)

    def function(x):
        with torch.autocast(x.device.type, enabled=False):
            return x + w @ w

    check("tx.compile", function, (whole(4, 4),), device, rtol=0, atol=0)


def test_a_program_keeps_the_autocast_that_it_was_exported_under(device):
    class Model(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, F.mse_loss(y, y + 300)

    model, x = Model(4, 4).to(device), whole(2, 4).to(device)
    with torch.no_grad(), torch.autocast(device, torch.float16):
        program, expected = torch.export.export(copy.deepcopy(model), (x,)), model(x)
    assert_same(tx.compile(program, device=device)(x), expected)


@pytest.mark.parametrize(
    "source",
    [
        lambda x: x * (2 if torch.is_autocast_enabled(x.device.type) else 3),
        lambda x: F.interpolate(x, scale_factor=2.0, mode="linear"),
    ],
)
def test_a_call_under_autocast_is_refused_wherever_eager_torch_differs(device, source):
    x = torch.randn(1, 1, 4, device=device).half()
    ex, plain = tx.compile(source, (x,), device=device), source(x)
    with torch.autocast(device, torch.float16):
        expected = source(x)
        if expected.dtype == plain.dtype and torch.equal(expected, plain):  # A CPU resizes in any type.
            assert_same(ex(x), expected)
        else:
            with pytest.raises(tx.BindingError, match="under float16 autocast"):
                ex(x)
        assert_same(tx.compile(source, (x,), device=device)(x), expected)
