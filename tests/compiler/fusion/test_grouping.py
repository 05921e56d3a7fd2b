"""Which nodes share a kernel."""

import pytest

from tests.compiler.fusion.support import f32, functions, fused, instructions, templates
from tritonexec.compiler.fusion.groups import MAX_STORES, SMALL
from tritonexec.compiler.kernel import MAX_PRODUCTS, Accumulate, Dot


def test_pointwise_ops_and_views_are_one_kernel():
    (task,) = fused(lambda x: x.exp().t()[1:].sin(), f32(8, 8)).tasks
    assert functions(task) == ["exp", "sin"]


def test_what_follows_a_matmul_one_to_one_is_its_epilogue():
    result = fused(lambda x, w: (x @ w).t().exp(), f32(32, 16), f32(16, 64))
    assert templates(result) == ["matmul"] and functions(result.tasks[0]) == ["exp"]


def test_a_slice_is_not_one_to_one_and_ends_the_epilogue():
    assert templates(fused(lambda x, w: (x @ w)[1:].exp(), f32(32, 16), f32(16, 64))) == [
        "matmul",
        "pointwise",
    ]


def test_a_matmuls_operand_is_stored_but_a_reductions_is_computed_inline():
    assert templates(fused(lambda x, w: x.exp() @ w, f32(32, 16), f32(16, 64))) == ["pointwise", "matmul"]
    assert templates(fused(lambda x: x.exp().sum(1), f32(32, 100))) == ["reduction"]


def test_products_of_one_operand_share_a_kernel_up_to_the_limit():
    weights = [f32(16, 64)] * (MAX_PRODUCTS + 1)
    result = fused(lambda x, *weights: [x @ w for w in weights], f32(32, 16), *weights)
    counts = [sum(isinstance(each, Dot) for each in task.kernel.body) for task in result.tasks]
    assert counts == [MAX_PRODUCTS, 1]


@pytest.mark.parametrize(("axis", "kernels"), [(1, 1), (0, 2)])
def test_a_second_reduction_joins_the_first_only_along_the_same_rows(axis, kernels):
    result = fused(lambda x: (x - x.amax(1, keepdim=True)).sum(axis), f32(100, 100))
    assert templates(result) == ["reduction"] * kernels
    assert [each.kind for each in instructions(result, Accumulate)] == ["max", "sum"]


@pytest.mark.parametrize(("length", "kernels"), [(SMALL, 1), (SMALL + 1, 2)])
def test_unrelated_outputs_share_a_kernel_only_while_they_are_small(length, kernels):
    assert len(fused(lambda x, y: (x.exp(), y.sin()), f32(length), f32(7)).tasks) == kernels


def test_a_kernel_has_a_limited_number_of_stores():
    result = fused(lambda x: [x * (i + 2) for i in range(MAX_STORES + 1)], f32(8))
    assert [len(task.kernel.stores) for task in result.tasks] == [MAX_STORES, 1]
