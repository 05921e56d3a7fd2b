"""Graphs too long, wide or tangled for one kernel are cut, and still right."""

import pytest
import torch

import tritonexec as tx
from tests.compiler.support import checked_plan


def repeated(step, count):
    def function(x):
        for position in range(count):
            x = step(x, position)
        return x

    return function


def test_a_chain_of_a_thousand_ops_is_one_kernel(device):
    chain = repeated(lambda x, i: x + i if i % 2 else -x, 1000)
    assert len(checked_plan(chain, torch.arange(8), device=device).launches) == 1


def test_ten_thousand_ops_meet_no_recursion_limit(device):
    chain = repeated(lambda x, i: x + 1 if i % 2 else -x, 10_000)
    assert len(checked_plan(chain, torch.arange(8), device=device).launches) == 10


def test_shuffles_do_not_nest_without_end(device):
    shuffles = repeated(lambda x, i: x.t().reshape((6, 35) if i % 2 else (10, 21)) + 1, 200)
    assert len(checked_plan(shuffles, torch.arange(210).view(14, 15), device=device).launches) <= 10


def test_reading_a_value_through_two_views_does_not_double_the_work_forever(device):
    stencil = repeated(lambda x, i: (x.roll(i + 1, 0) + x.flip(0)) % 7, 14)
    plan = checked_plan(stencil, torch.arange(101), device=device)
    assert max(len(launch.source.splitlines()) for launch in plan.launches) < 3000


def test_a_wide_concatenation_stays_within_cudas_parameters(device):
    parts = [torch.full((2,), float(i)) for i in range(600)]
    g = tx.GraphBuilder()
    graph = g.build(g.cat([g.input(f"x{i}", (2,), torch.float32) for i in range(600)], 0))
    executor = tx.compile(graph, device=device)
    assert torch.equal(executor(*parts).cpu(), torch.cat(parts))
    assert max(len(launch.arguments) for launch in executor.plan.launches) < 500


@pytest.mark.parametrize("start", [lambda x: x, lambda x: x @ x], ids=["pointwise", "epilogue"])
def test_many_outputs_stay_within_cudas_parameters(start, device):
    x = torch.arange(9.0).view(3, 3)
    plan = checked_plan(lambda x: tuple(start(x) + i for i in range(600)), x, device=device)
    assert max(len(launch.arguments) for launch in plan.launches) < 500


def test_reshapes_that_only_add_or_split_axes_never_cut_a_chain(device):
    chain = repeated(lambda x, i: (x.t().unsqueeze(1) + i).squeeze(1), 200)
    assert len(checked_plan(chain, torch.arange(24).view(4, 6), device=device).launches) == 1
