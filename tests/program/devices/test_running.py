import warnings

import pytest
import torch
from torch.testing import assert_close

import tritonexec as tx
from tests.program.devices.graphs import add_sub, mapping_for, scattered
from tritonexec.compiler.fusion import assemble
from tritonexec.compiler.passes import host_runs, placement
from tritonexec.plan import Copy, HostCall, Launch
from tritonexec.program import devices


def kinds(plan):
    return [type(step) for step in plan.steps]


def check_add_sub(ex):
    i = torch.arange(4.0)
    total, difference = ex(i, i + 1, i - 1)
    assert total.tolist() == [1, 3, 5, 7]
    assert difference.tolist() == [[2, 3], [4, 5]]
    return total, difference


def check_scattered(seed, main, real):
    graph, eager = scattered(seed)
    ex = tx.compile(graph, device=main, devices=mapping_for(graph, real))
    state = torch.zeros(4)
    for rows in (3, 5):
        x, y = torch.randn(2, rows, 4)
        *expected, state = eager(x, y, state)
        assert_close([each.cpu() for each in ex(x, y)], expected)
        assert_close(ex.state["total"].cpu(), state)
    return ex


@pytest.mark.core
def test_two_devices_have_a_copy_between_them(device):
    ex = tx.compile(add_sub(), device=device, devices={"first": "cpu:0", "second": "cpu:1"})
    check_add_sub(ex)
    assert kinds(ex.plan) == [Launch, Copy, Launch]
    assert [launch.device for launch in ex.plan.launches] == ["cpu", "cpu:1"]


def test_virtual_devices_on_one_real_device_fuse(device):
    ex = tx.compile(add_sub(), device=device)
    check_add_sub(ex)
    assert kinds(ex.plan) == [Launch]
    assert ex.plan.arena_bytes == 0


def test_each_device_has_its_own_arena():
    g = tx.GraphBuilder()
    x = g.input("x", (64,))
    for name in "aba":
        with g.on(name):
            x = x * 2 + 1
    ex = tx.compile(g.build(x), device="cpu", devices={"b": "cpu:1"})
    assert_close(ex(torch.arange(64.0)), torch.arange(64.0) * 8 + 7)
    assert {name for name, size in ex.plan.arena_sizes.items() if size} == {"cpu", "cpu:1"}


def test_strided_tensors_bind_on_either_side_of_a_border():
    g = tx.GraphBuilder()
    with g.on("a"):
        x = g.input("x", (3, 4))
    with g.on("b"):
        y = x + 1
    ex = tx.compile(g.build(y, x), device="cpu", devices={"b": "cpu:1"})
    given, out = torch.randn(4, 3).T, torch.zeros(2, 3, 8)[..., ::2]
    ex(given, out=list(out))
    assert_close(list(out), [given + 1, given])


@pytest.mark.parametrize("seed", range(8))
def test_random_placements_agree_with_eager(seed):
    check_scattered(seed, "cpu", ("cpu:1", "cpu:2", "cpu"))


@pytest.mark.parametrize("seed", range(11))
def test_torchs_share_of_a_mixed_plan_agrees_with_eager(seed, monkeypatch):
    for module in (placement, host_runs, assemble):  # The interpreter stands in for the GPU, as cpu:9.
        monkeypatch.setattr(module, "is_host", lambda device: device != "cpu:9")
    ex = check_scattered(seed, "cpu:9", ("cpu", "cpu:9", "cpu"))
    assert HostCall in kinds(ex.plan)
    assert {launch.device for launch in ex.plan.launches} <= {"cpu:9"}


def test_submodules_are_virtual_devices():
    model = torch.nn.Sequential()
    model.front, model.skip, model.back = torch.nn.Linear(4, 8), torch.nn.Identity(), torch.nn.Tanh()
    x = torch.randn(2, 4)
    ex = tx.compile(model, (x,), device="cpu", devices={"back": "cpu:1", "skip": "cpu:2"})
    assert_close(ex(x), model(x))
    assert kinds(ex.plan) == [Launch, Copy, Launch]


def test_a_plan_for_a_gpu_and_the_host_is_built_without_a_gpu():
    plan = tx.build(add_sub(), devices={"second": "cpu"}).plan
    assert kinds(plan) == [Launch, Copy, HostCall]
    assert [step.device for step in plan.steps] == ["cuda:0", "cuda:0", "cpu"]
    (result,) = plan.steps[-1].function([torch.ones(4), torch.ones(4)], {})
    assert result.tolist() == [[0, 0], [0, 0]]


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_gpu_and_the_host_work_together(first, second):
    ex = tx.compile(add_sub(), devices={"first": first, "second": second})
    assert [each.device.type for each in check_add_sub(ex)] == [first, second]


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(8))
def test_random_placements_on_a_gpu_and_the_host(seed):
    check_scattered(seed, "cuda", ("cpu", "cuda", "cpu"))


@pytest.mark.parametrize("name", ["cuda:99", "tpu", "cuda:-1", "cpu:x", "meta", ""])
def test_a_device_that_does_not_exist_is_refused_by_name(name):
    with pytest.raises(tx.Error, match=repr(name)):
        tx.compile(add_sub(), device=name)
    with pytest.raises(tx.Error, match=repr(name)):
        tx.compile(add_sub(), device="cpu", devices={"first": name})


def test_a_misspelt_virtual_device_is_refused():
    with pytest.raises(tx.Error, match=r"'secnod'.*\['first', 'second'\]"):
        tx.compile(add_sub(), device="cpu", devices={"secnod": "cpu:1"})


def test_the_interpreter_is_announced_once_and_only_if_it_was_not_asked_for(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    devices._warn_once_of_the_interpreter.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tx.compile(add_sub(), device=torch.device("cpu"))
        assert not caught
        assert [tx.compile(add_sub()).program.options.device for _ in range(2)] == ["cpu", "cpu"]
    assert ["slow" in str(each.message) for each in caught] == [True]
