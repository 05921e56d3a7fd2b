import itertools

import pytest
import torch

import tritonexec as tx
from tests.builder.ops.comparing import DTYPES
from tritonexec.ir.primitives import Cast
from tritonexec.ir.primitives.reference import evaluate

OPERANDS = [True, 2, 2.5, *(torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in [(), (2,)])]


@pytest.mark.parametrize("name", ["add", "mul", "div", "lt", "pow", "remainder", "copysign", "bitwise_and"])
def test_result_types_are_torchs(name):
    g = tx.GraphBuilder()
    for a, b in itertools.product(OPERANDS[3:], OPERANDS):
        try:
            expected = getattr(torch, name)(a, b)
        except RuntimeError:
            continue
        result = getattr(g, name)(a, b)
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape), (a, b)


def test_where_promotes_both_sides_and_numbers():
    g, mask = tx.GraphBuilder(), torch.tensor([True, False])
    for a, b in itertools.product(OPERANDS, OPERANDS):
        assert g.where(mask, a, b).dtype == torch.where(mask, a, b).dtype, (a, b)


def test_a_size_is_an_integer_number():
    g = tx.GraphBuilder()
    x = g.input("x", ("n",), torch.float16)
    ones = torch.ones(70000, dtype=torch.float16)
    assert (x.int() + x.shape[0]).dtype == torch.int32
    assert torch.equal(*evaluate(g.build(x / x.shape[0]), [ones]), ones / 70000)


def test_a_number_keeps_float32_beside_a_half_and_costs_no_cast_when_exact():
    g = tx.GraphBuilder()
    x = g.input("x", (1000,), torch.float16)
    sample = torch.randn(1000).half()
    assert torch.equal(*evaluate(g.build(x + 0.1), [sample]), (sample.float() + 0.1).half())
    assert not any(isinstance(node.op, Cast) for node in g.build((x * 0.5 + 2) ** 2).nodes)


def test_each_op_rounds_to_its_dtype(device):
    g = tx.GraphBuilder()
    x = g.input("x", (1,), torch.float16)
    square = x * x
    results = tx.compile(g.build(square, square / x, square.isinf()), device=device)(
        torch.tensor([300.0]).half()
    )
    assert [each.item() for each in results] == [torch.inf, torch.inf, True]
