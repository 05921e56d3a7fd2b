"""Ten times the graph takes about ten times the code, also where values are read again and again."""

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx
from bench import growth
from tests.compiler.fusion.support import cat, f32, functions, fused, fused_graph, intermediates
from tests.compiler.support import checked_plan
from tests.fuzz import test_differential
from tritonexec.compiler.fusion import cost
from tritonexec.compiler.kernel import Kernel


def pad(x, amounts):
    return F.pad(x, amounts) if isinstance(x, torch.Tensor) else x.pad(amounts)


def repeated(step):
    def function(y, steps):
        for position in range(steps):
            y = step(y, position)
        return y

    return function


def stacked_recurrence(x, steps):
    history = [x]
    for _ in range(steps):
        history.append((history[-1] * 0.5 + x).tanh())
    return cat([each[None] for each in history])


def assign_next(y, position):
    at = position % 15
    return y.slice_scatter(y[at : at + 1].cos(), 0, at + 1, at + 2)


CHAINS = {
    "append": repeated(lambda y, _: cat([y, y[-1:].sin()])),
    "prepend two": repeated(lambda y, _: cat([y[:2].sin(), y])),
    "append from two": repeated(lambda y, _: cat([y, (y[-1:] + y[-2:-1]).sin()])),
    "append and map": repeated(lambda y, _: cat([y, y[-1:].sin()]).cos()),
    "append the mean": repeated(lambda y, _: cat([y, y.mean(0, keepdim=True)])),
    "rotate": repeated(lambda y, _: cat([y[1:].cos(), y[:1].sin()])),
    "pad": repeated(lambda y, _: pad(y, (1, 1)).cos()),
    "stencil": repeated(lambda y, _: (pad(y, (1, 0))[:-1] + pad(y, (0, 1))[1:]).sin()),
    "assign": repeated(assign_next),
    "stacked recurrence": stacked_recurrence,
}


def code_size(result):
    """Instructions, and the index expressions that they compute."""
    return sum(1 + len(each.expressions) for task in result.tasks for each in task.kernel.body)


@pytest.mark.parametrize("name", CHAINS)
def test_code_is_linear_in_the_length_of_a_chain(name):
    short, long = (fused(lambda y, steps=steps: CHAINS[name](y, steps), f32(16)) for steps in (20, 200))
    assert code_size(long) <= 13 * code_size(short)
    assert sum(len(task.kernel.body) for task in long.tasks) <= 25 * 200


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_that_is_cut_matches_eager(name, device):
    checked_plan(lambda y: CHAINS[name](y, 12), torch.randn(16), device=device, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("steps", [20, 200])
def test_appending_computes_each_sine_only_a_few_times(steps):
    tasks = fused_graph(growth.appends(steps)).tasks
    assert sum(functions(task).count("sin") for task in tasks) <= 2.5 * steps


@pytest.mark.parametrize(
    "function",
    [lambda x: x.avg_pool2d(5), lambda x: x.interpolate((70, 70), mode="bicubic")],
    ids=["pooling", "resizing"],
)
def test_a_few_fan_outs_are_recomputed_rather_than_stored(function):
    result = fused(lambda x: function((x * 2 + 1).exp()), f32(1, 3, 50, 50))
    assert len(result.tasks) == 1 and not intermediates(result)


@pytest.mark.parametrize("size", [(1, 1), (1, 2), (2, 1), (1, 3), (2, 2)])
def test_a_convolution_is_one_kernel_however_small_its_map(size):
    assert len(fused_graph(growth.separable_convs(3, *size)).tasks) == 6


def test_convolutions_that_are_cut_match_eager(device):
    def function(x, pointwise, depthwise):
        conv2d = F.conv2d if isinstance(x, torch.Tensor) else lambda x, *args, **more: x.conv2d(*args, **more)
        for _ in range(2):
            x = conv2d(conv2d(x, pointwise), depthwise, padding=1, groups=24)
        return x

    inputs = torch.randn(1, 24, 1, 2), torch.randn(24, 24, 1, 1) / 5, torch.randn(24, 1, 3, 3)
    checked_plan(function, *inputs, device=device, rtol=1e-4, atol=1e-4)


def test_a_kernel_works_out_only_once_which_states_it_may_overwrite(monkeypatch):
    analysed, analyse = [], Kernel.overwriters.func
    monkeypatch.setattr(Kernel.overwriters, "func", lambda kernel: analysed.append(kernel) or analyse(kernel))
    short, long = (fused_graph(growth.state_chain(states)) for states in (100, 1000))
    assert 0 < len(analysed) <= len(short.tasks) + len(long.tasks) <= 40
    assert code_size(long) <= 11 * code_size(short)


def test_a_chain_of_states_across_kernels_reads_the_old_values(device):
    ex, states = tx.compile(growth.state_chain(70), device=device), torch.randn(70, 16)
    for position, value in enumerate(states):
        ex.state[f"state{position}"].copy_(value)
    x = torch.randn(16)
    torch.testing.assert_close(ex(x).cpu(), states[-1] * 2)
    actual = torch.stack([ex.state[f"state{position}"].cpu() for position in range(70)])
    torch.testing.assert_close(actual, states * 0.5 + torch.cat([x[None], states[:-1]]))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.long) for n in range(4, 70))]
)
def test_random_graphs_are_right_when_cut_at_every_fork(seed, device, monkeypatch):
    monkeypatch.setattr(cost, "MAX_FAN_OUTS", 0)
    monkeypatch.setattr(cost, "MAX_OPS", 5 + seed % 20)
    test_differential.check(seed, device, monkeypatch)
