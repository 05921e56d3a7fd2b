"""The standard for whole models, against eager torch."""

import copy

import torch
from torch.utils import _pytree as pytree

from tritonexec.ir.trees import TreeSpec


def tensors_of(result):
    leaves = []
    TreeSpec.of(result, leaves)
    return [each.cpu() for each in leaves]


def as_dtype(dtype, tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, tree)


def on_device(device, tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), tree)


def error(actual, truth):
    return float((actual.double() - truth).norm() / truth.double().norm().clamp(min=1e-30))


def assert_accurate(result, module, *args, **kwargs):
    """In float32 the relative error is under 1e-4. In half types, against float64, at most twice eager's."""
    with torch.no_grad():
        expected = copy.deepcopy(module)(*args, **kwargs)
        truths = tensors_of(expected)
        if any(each.dtype in (torch.float16, torch.bfloat16) for each in truths):
            wide_args, wide_kwargs = as_dtype(torch.float64, (args, kwargs))
            truths = tensors_of(copy.deepcopy(module).double()(*wide_args, **wide_kwargs))
    assert type(result) is type(expected)
    for actual, eager, truth in zip(tensors_of(result), tensors_of(expected), truths, strict=True):
        assert (actual.shape, actual.dtype) == (eager.shape, eager.dtype)
        if not eager.is_floating_point():
            assert torch.equal(actual, eager)
        else:
            assert error(actual, truth) <= (2 * error(eager, truth) if eager.itemsize == 2 else 1e-4)
