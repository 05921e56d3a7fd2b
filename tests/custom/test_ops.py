"""The hand-written kernels of `ops/`."""

import pytest
import torch
from torch.testing import assert_close

import ops
import tritonexec as tx


def everything(a, b):
    return (
        ops.add(a, b),
        ops.subtract(a, b),
        ops.multiply(a, b),
        ops.leaky_relu(a, slope=0.25),
        ops.reshape(a, shape=(-1, 2)),
        ops.transpose(a),
        *ops.deinterleave(a),
    )


def expected(a, b):
    leaky = torch.where(a > 0, a, a * 0.25).to(a.dtype)
    return a + b, a - b, a * b, leaky, a.reshape(-1, 2), a.mT, a[..., 0::2], a[..., 1::2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_they_match_torch_at_any_size(device, dtype):
    g = tx.GraphBuilder()
    shape = (g.dim("batch", min=0), "rows", 2 * g.dim("pairs"))
    ex = tx.compile(
        g.build(*everything(g.input("a", shape, dtype), g.input("b", shape, dtype))), device=device
    )
    for sizes in [(2, 33, 70), (1, 1, 2), (0, 3, 4)]:
        a, b = (torch.randn(2, *sizes, device=device) * 10).to(dtype)
        assert_close(ex(a, b), expected(a, b), rtol=0, atol=0)


def test_they_compile_for_a_gpu():
    g = tx.GraphBuilder()
    a, b = (g.input(name, (256, 512), torch.float16) for name in "ab")
    launches = tx.build(g.build(*everything(a, b)), target="sm_80").plan.launches
    assert len(launches) == 7
    assert all("ld.global.v" in launch.ptx and "st.global.v" in launch.ptx for launch in launches)


def test_operands_that_differ_are_refused():
    g = tx.GraphBuilder()
    with pytest.raises(tx.GraphError, match=r"float32\[4\], float32\[5\]"):
        ops.add(g.input("a", (4,)), g.input("b", (5,)))
