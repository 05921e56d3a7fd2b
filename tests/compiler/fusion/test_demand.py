"""Which values reach memory."""

from tests.compiler.fusion.support import f32, functions, fused, instructions, intermediates, templates
from tritonexec.compiler.kernel import Accumulate
from tritonexec.plan import Role


def test_only_the_end_of_an_epilogue_is_stored():
    result = fused(lambda x, w: (x @ w).exp().sin() @ w, f32(32, 32), f32(32, 32))
    assert [functions(task) for task in result.tasks] == [["exp", "sin"], []]
    assert len(intermediates(result)) == 1


def test_a_value_that_follows_from_a_stored_one_is_recomputed():
    def function(x, w):
        y = x @ w
        return y.flip(0) + y.exp().flip(1)

    result = fused(function, f32(32, 32), f32(32, 32))
    assert [functions(task) for task in result.tasks] == [[], ["exp", "add"]]
    assert len(intermediates(result)) == 1


def test_a_later_kernel_reads_an_output():
    result = fused(lambda x, w: (x @ w, (x @ w).flip(0)), f32(32, 32), f32(32, 32))
    assert [each.role for each in result.tasks[1].reads] == [Role.OUTPUT]


def test_a_gemv_redoes_the_one_row_reduction_before_it():
    result = fused(lambda x, w: (x / x.amax(1, keepdim=True)) @ w.t(), f32(1, 100), f32(200, 100))
    assert templates(result) == ["reduction"] and not intermediates(result)
    assert [each.kind for each in instructions(result, Accumulate)] == ["max", "sum"]
