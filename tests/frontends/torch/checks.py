"""Compares a compiled source with eager torch, on inputs other than the example."""

import copy

import torch
from torch.utils import _pytree as pytree

import tritonexec as tx


def on(device, nest):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), nest)


def assert_same(actual, expected, **tolerances):
    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for a, b in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected)):
        if torch.is_tensor(b):
            torch.testing.assert_close(a.cpu(), b.cpu(), equal_nan=True, **tolerances)
        else:
            assert a == b and type(a) is type(b)


def check_calls(ex, source, calls, device, **tolerances):
    """Each call must give what eager torch gives, and leave its arguments as eager torch leaves them."""
    eager = copy.deepcopy(source)
    for args in calls:
        mine, theirs = on(device, args), on("cpu", args)
        with torch.no_grad():
            assert_same(ex(*mine), eager(*theirs), **tolerances)
        assert_same(mine, theirs, **tolerances)
    return eager


def check(source, *shapes, device, calls=1, **tolerances):
    """Compiles `source` for random tensors of these shapes, and checks it on others."""
    example, *others = (tuple(torch.randn(shape) for shape in shapes) for _ in range(1 + calls))
    ex = tx.compile(source, example, device=device)
    eager = check_calls(ex, source, others, device, **tolerances)
    return ex, eager


def input_names(ex):
    return list(ex.get_input_info()[0])
