"""The cheaper formulas are as accurate as eager torch's. `--emulate` checks their PTX."""

import math

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx
from tests.compiler.support import graph_of

pytestmark = pytest.mark.core
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
SPECIAL = [0.0, -0.0, 1.0, 3.0, 49.0, 255.0, 1e-44, 1e-38, 1e-25, 1e25, 3e38, math.inf, -math.inf, math.nan]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


def run(function, *inputs, device):
    ex = tx.compile(graph_of(function, *inputs), device=device)
    return ex(*inputs).cpu(), "".join(launch.source for launch in ex.plan.launches)


def last_place(x, dtype):
    limits = torch.finfo(dtype)
    return x.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps


def assert_as_accurate(actual, eager, truth, places=0.52):
    """For each element: all but correctly rounded, or else no further from the truth than eager torch."""
    finite = eager.isfinite()
    torch.testing.assert_close(actual[~finite], eager[~finite], rtol=0, atol=0, equal_nan=True)
    allowed = torch.maximum((eager.double() - truth).abs(), places * last_place(truth, actual.dtype))
    wrong = finite & ~((actual.double() - truth).abs() <= allowed)
    assert not wrong.any(), torch.stack([actual.double(), eager.double(), truth], -1)[wrong][:9]


@halves
@pytest.mark.parametrize("name", ["exp", "sigmoid", "silu"])
def test_exponentials_on_every_input(name, dtype, device):
    x, eager = every_value(dtype), {"exp": torch.exp, "sigmoid": torch.sigmoid, "silu": F.silu}[name]
    actual, source = run(lambda x: getattr(x, name)(), x, device=device)
    assert "tx_fast_exp" in source
    assert_as_accurate(actual, eager(x.float()).to(dtype), eager(x.double()))


@halves
def test_gelu_on_every_input(dtype, device):
    x = every_value(dtype)
    actual, source = run(lambda x: x.gelu(), x, device=device)
    # As torch writes it for a GPU, which cancels in the negative tail.
    eager = (x.float() * 0.5 * (1 + (x.float() * math.sqrt(0.5)).erf())).to(dtype)
    truth = x.double() * 0.5 * (x.double() * -math.sqrt(0.5)).erfc()
    assert "tx_one_plus_erf" in source
    assert_as_accurate(actual, eager, truth)


@halves
@pytest.mark.parametrize("length", [2, 60_000])
def test_softmax_on_every_difference(length, dtype, device):
    x = every_value(dtype)
    x = (
        torch.stack([x, torch.zeros_like(x)], 1)
        if length == 2
        else F.pad(x[x < 3], (0, length))[None, :length]
    )
    actual, source = run(lambda x: x.softmax(-1), x, device=device)
    assert "libdevice.exp" not in source
    assert_as_accurate(actual, x.float().softmax(-1).to(dtype), x.double().softmax(-1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.to(torch.float32).exp(),
        lambda x: (x.to(torch.float32).exp() - 1).to(x.dtype),
        lambda x: x.to(torch.float32).gelu(),
        lambda x: x.log_softmax(-1),
    ],
)
def test_a_result_that_would_show_the_error_keeps_the_library_function(function, device):
    assert "libdevice.e" in run(function, torch.randn(4, 8).half(), device=device)[1]


def assert_divides(actual, x, by):
    """Within a hair of correctly rounded. Results near the denormals may be a last place off, as on a GPU."""
    eager, truth = x / by, x.double() / by.double()
    tiny = truth.abs() < 2.0**-100
    assert_as_accurate(actual[~tiny], eager[~tiny], truth[~tiny], 0.5001)
    assert_as_accurate(actual[tiny], eager[tiny], truth[tiny], 1.5)
    assert torch.equal(actual.signbit() | eager.isnan(), eager.signbit() | eager.isnan())


@pytest.mark.parametrize("divisor", [255, 3, 49, -0.1, 4096, 1e-19, 7e18, 1e-40, 0.0, math.inf])
def test_division_by_a_number(divisor, device):
    by = torch.tensor(divisor, dtype=torch.float32)
    halves = (every_value(each).float() for each in (torch.float16, torch.bfloat16))
    x = torch.cat([*halves, torch.arange(4096) * by, torch.randn(4096)])
    actual, source = run(lambda x: x / divisor, x, device=device)
    assert ("tx_divide" in source) == (not 1e-20 < abs(divisor) < 1e19)
    assert_divides(actual, x, by)


@pytest.mark.parametrize("in_reduction", [False, True])
def test_division_by_a_rows_value(in_reduction, device):
    special = torch.tensor(SPECIAL)
    by = torch.cat([special, -special, torch.randn(100) * 100, torch.randn(128).mul(30).exp()])[:, None]
    x = torch.cat([special.expand(256, -1), by * torch.arange(50), torch.randn(256, 192).mul(20).exp()], 1)
    rows = by.expand(x.shape).contiguous() if in_reduction else by
    actual, source = run(lambda x, y: x / (y.amax(1, True) if in_reduction else y), x, rows, device=device)
    assert "tx_reciprocal" in source
    assert_divides(actual, x, by)
