"""What a failed run, a look and a copy do to an executor's state, outputs and random stream."""

import copy
import pickle

import pytest
import torch
from torch import nn

import tritonexec as tx
from tests.frontends.torch.checks import assert_same
from tritonexec.runtime.stepper import Stepper

GOOD, BAD = torch.tensor([1]), torch.tensor([9])
COPIERS = [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2))
        self.table = nn.Embedding.from_pretrained(torch.arange(6.0).view(3, 2))

    def forward(self, i):
        return self.total.mul_(self.table(i)[0]) * 1

    def asserting(self, i):
        torch._assert_async((i < 3).all())
        self.total.add_(i)

    def waiting(self, i):
        self.total.add_(1)
        return self.table(i).nonzero().sum() + self.total

    def reading(self, i):
        return self.total * self.table(i)[0]


def fail(ex, *inputs):
    with pytest.raises(IndexError) as caught:
        ex(*inputs)
        ex.synchronize()
    return str(caught.value)


@pytest.mark.parametrize("method", ["forward", "asserting", "waiting"])
def test_after_a_failed_run_nothing_goes_on_until_a_reset(method, device):
    eager, ex = Running(), tx.compile(getattr(Running(), method), (GOOD,), device=device)
    ex.run(i=GOOD)
    ex(GOOD)
    assert "reset_state" in fail(ex, BAD)
    for use in (
        lambda: ex(GOOD),
        ex.run,
        ex.check,
        ex.clone,
        lambda: pickle.dumps(ex),
        lambda: copy.copy(ex),
    ):
        with pytest.raises(tx.Error, match=r"an earlier run failed.*'total'.*reset_state"):
            use()
    ex.synchronize()
    ex.reset_state()
    for _ in range(2):
        assert_same(ex(GOOD), getattr(eager, method)(GOOD))
    assert_same(ex.state["total"], eager.total)
    assert not ex.clone().synchronize()


@pytest.mark.parametrize("copier", [lambda x: x, *COPIERS])
def test_a_failure_stops_those_that_share_the_state_and_no_others(copier, device):
    module = Running()
    writer = tx.compile(module, (GOOD,), device=device)
    reader = tx.compile(lambda: module.total * 1, (), share=writer)
    stateless = tx.compile(lambda i: module.table(i), (GOOD,), share=writer)
    writer, reader, stateless, clone = *copier((writer, reader, stateless)), writer.clone()
    reader()
    fail(writer, BAD)
    del writer
    with pytest.raises(tx.Error, match="reset_state"):
        reader()
    assert stateless(GOOD).tolist() == [[2, 3]] and clone(GOOD).tolist() == [2, 3]
    reader.reset_state()
    assert reader().tolist() == [1, 1]


def test_a_failure_that_writes_no_state_stops_nothing(device):
    module = Running()
    writer = tx.compile(module, (GOOD,), device=device)
    reader = tx.compile(module.reading, (GOOD,), share=writer)
    noisy = tx.compile(lambda i: module.table(i) + torch.rand(2), (GOOD,), device=device)
    for ex in (reader, noisy):
        assert "reset_state" not in fail(ex, BAD)
        ex(GOOD)
    assert writer(GOOD).tolist() == [2, 3]


def test_a_fault_that_nobody_has_seen_yet_is_not_lost_or_blamed_on_new_state(device, monkeypatch):
    """A GPU sets its flags after the call has returned. Here the interpreter does not look at them either."""
    module = Running()
    writer = tx.compile(module, (GOOD,), device=device)
    reader = tx.compile(lambda: module.total * 1, (), share=writer)

    def fail_quietly():
        with monkeypatch.context() as patch:
            patch.setattr(type(writer._storage.faults), "report", lambda _: None)
            writer(BAD)
            writer.synchronize()

    for use in (reader, lambda: pickle.dumps(reader)):
        fail_quietly()
        with pytest.raises(IndexError, match="reset_state"):
            use()
        reader.reset_state()
    fail_quietly()
    writer.reset_state()
    assert "reset_state" not in fail(writer, GOOD)
    assert writer(GOOD).tolist() == [2, 3]


def test_a_run_that_is_interrupted_between_steps_spoils_the_state(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ex = tx.compile(Running(), (GOOD,), device="cpu")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Stepper, "finish", interrupt)
        ex(GOOD)
    with pytest.raises(tx.Error, match=r"KeyboardInterrupt.*reset_state"):
        ex(GOOD)


LOOKS = {
    "prepare": lambda ex: ex.prepare(),
    "shapes": lambda ex: (ex.output_shapes(), ex.get_output_info()),
    "check": lambda ex: ex.check(),
    "profile": lambda ex: ex.profile(),
    "benchmark": lambda ex: ex.benchmark(repeat=1, number=1),
    "end to end": lambda ex: ex.benchmark(repeat=1, number=1, end_to_end=True),
    "debug": lambda ex: ex.debug_get_output("output_0"),
}


class Noisy(nn.Module):
    def __init__(self, waits):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.waits = waits

    def forward(self, x):
        x = x[x > 0] if self.waits else x
        return x * self.steps.add_(1) + torch.rand_like(x)


@pytest.mark.parametrize("waits", [False, True])
def test_a_look_leaves_the_outputs_the_state_and_the_random_streams(waits, device):
    shapes, x = ({0: torch.export.Dim("n", max=16)},), torch.ones(8, device=device)
    ex = tx.compile(Noisy(waits), (x,), dynamic_shapes=shapes, device=device)
    twin = ex.clone()
    if waits:
        ex.set_output_zero_copy(0, torch.zeros_like(x))
    for each in (ex, twin):
        each.seed(1)
        each.run(x=x[:3])
        each.set_input(x=x[:5])
    torchs_stream = torch.get_rng_state()
    for name, look in LOOKS.items():
        look(ex)
        assert ex.get_output(0).equal(twin.get_output(0)), name
        assert torch.get_rng_state().equal(torchs_stream), name
    ex.run()
    twin.run()
    assert ex.get_output(0).equal(twin.get_output(0)) and ex.state["steps"].item() == 2


def test_a_run_that_is_refused_leaves_the_last_outputs(device):
    x, shapes = torch.ones(8, device=device), [{0: torch.export.Dim("n", max=16)}] * 2
    ex = tx.compile(lambda a, b: a.add_(1) + b, (x, x), dynamic_shapes=shapes, device=device)
    ex.run(a=x[:3], b=x[:3])
    ex.set_input_zero_copy(a=x, b=x)
    with pytest.raises(tx.BindingError, match="overlap"):
        ex.run()
    assert ex.get_output(0).tolist() == [3, 3, 3]


@pytest.mark.parametrize("method", ["forward", "waiting"])
def test_a_look_that_fails_spoils_nothing(method, device):
    ex = tx.compile(getattr(Running(), method), (GOOD,), device=device)
    ex.set_input(i=BAD)
    for name, look in LOOKS.items():
        if method == "waiting" or name not in ("prepare", "shapes"):
            with pytest.raises(IndexError):
                look(ex)
    assert_same(ex(GOOD), getattr(Running(), method)(GOOD))


@pytest.mark.parametrize("copier", COPIERS)
def test_executors_that_are_copied_together_still_share(copier, device):
    module, eager = Running(), Running()
    first = tx.compile(module, (GOOD,), device=device)
    second = tx.compile(module, (GOOD.repeat(2),), share=first)
    first(GOOD)
    eager(GOOD)
    copies = copier({"second": second, "first": first, "clone": first.clone()})
    assert_same(copies["first"](GOOD), eager(GOOD))
    assert_same(copies["second"](GOOD.repeat(2)), eager(GOOD))
    alone = copy.copy(first)
    assert alone(GOOD).tolist() == [4, 9] and alone.program is first.program
    assert second.state["total"].tolist() == copies["clone"].state["total"].tolist() == [2, 3]


@pytest.mark.parametrize("copier", [*COPIERS, copy.copy, tx.Executor.clone])
def test_copies_draw_numbers_of_their_own_unless_seeded_alike(copier, device):
    x = torch.zeros(4)
    ex = tx.compile(lambda x: x + torch.randn_like(x), (x,), device=device)
    ex.seed(3)
    executors = ex, copier(ex), copier(ex)
    assert len({tuple(each(x).tolist()) for each in executors}) == 3
    for each in executors:
        each.seed(3)
    assert len({tuple(each(x).tolist()) for each in executors}) == 1
