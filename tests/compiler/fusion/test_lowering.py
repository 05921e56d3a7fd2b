"""The scalar body that a kernel gets."""

import torch

from tests.compiler.fusion.support import cat, f32, functions, fused, instructions
from tests.compiler.support import shaped
from tritonexec.compiler.kernel import Apply, Choose, Convert, Load, Lookup
from tritonexec.ir.symbolic.indices import Condition
from tritonexec.plan import Role


def kernel_of(function, *examples):
    (task,) = fused(function, *examples).tasks
    return task.kernel


def test_views_leave_only_an_address():
    kernel = kernel_of(lambda x: x.t()[1:].flip(1), f32(4, 6))
    (load,), (i, j) = kernel.body, kernel.axes
    assert load.offset == (3 - j) * 6 + (i + 1)


def test_a_value_is_computed_once_for_each_index_that_it_is_read_at():
    (same,) = fused(lambda x: x.exp() * x.exp().t().t(), f32(4, 4)).tasks
    (transposed,) = fused(lambda x: x.exp() * x.exp().t(), f32(4, 4)).tasks
    assert (functions(same), functions(transposed)) == (["exp", "mul"], ["exp", "exp", "mul"])


def test_zero_padding_is_a_guarded_load_and_other_padding_a_choice():
    kernel = kernel_of(lambda x: x.pad((2, 1)), f32(4))
    (i,), (load,) = kernel.axes, kernel.loads
    assert load.guards == (Condition(i, 2, False), Condition(i, 6, True))
    assert kernel.body[kernel.stores[0].value] is load
    assert len(instructions(fused(lambda x: x.pad((2, 1), value=5), f32(4)), Choose)) == 1


def test_a_guard_that_another_implies_is_dropped():
    kernel = kernel_of(lambda x: x.pad((1, 1)).exp().pad((2, 2)), f32(4))
    (i,), (load,) = kernel.axes, kernel.loads
    assert set(load.guards) == {Condition(i, 3, False), Condition(i, 7, True)}


def test_a_concatenation_loads_only_the_pieces_that_can_be_read():
    result = fused(lambda a, b, c: cat([a, b, c]).exp()[5:], f32(4), f32(4), f32(4))
    assert [each.key for each in result.tasks[0].reads] == [1, 2]


def test_half_precision_is_computed_in_float32():
    kernel = kernel_of(lambda x: x.exp(), shaped(4))
    assert [type(each) for each in kernel.body] == [Load, Convert, Apply, Convert]
    assert [each.dtype for each in kernel.body] == [torch.half, torch.float, torch.float, torch.half]


def test_a_gather_checks_its_index_and_has_a_fault_flag():
    result = fused(lambda x, rows: x.index_select(0, rows), f32(5), shaped(3, dtype=torch.int64))
    (task,), (lookup,) = result.tasks, instructions(result, Lookup)
    assert task.kernel.loads[-1].offset == lookup.var and lookup.var.extent == 5
    assert task.buffers[lookup.slot].role is Role.FAULT and len(result.faults) == 1


def test_equal_layers_give_equal_kernels():
    first, second = fused(lambda x, a, b: ((x @ a).exp() @ b).exp(), *[f32(32, 32)] * 3).tasks
    assert first.kernel == second.kernel
