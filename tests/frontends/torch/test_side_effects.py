"""What a call leaves behind: later calls match eager torch, or compiling refuses."""

import collections
import copy
import functools

import pytest
import torch
from torch import nn

import tritonexec as tx
from tests.frontends.torch.checks import check, check_calls
from tests.models import zoo
from tritonexec.frontends.torch import from_torch

pytestmark = pytest.mark.filterwarnings("error:the source")
long = pytest.mark.long

TOTAL = torch.zeros(2, 2)


class Holding(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in copy.deepcopy(attributes).items():
            self.register_buffer(name, value) if name in buffers else setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def trace(source, *others):
    return from_torch(source, (torch.ones(2, 2), *others))


def keeps_the_first(self, x):
    self.held = x if self.held is None else self.held
    return x - self.held


def keeps_the_last(self, x):
    before, self.held = self.held, x + 1
    return x if before is None else x + before


def keeps_its_noise(self, x):
    self.held = torch.randn(2) if self.held is None else self.held
    return x + self.held


def allocates_late(self, x):
    self.held = torch.zeros(2) if self.held is None else self.held
    self.held[0] += 1
    return x * self.held


def grows(self, x):
    self.held = torch.cat([self.held, x]) if self.held.numel() else x
    return self.held.sum(0)


@pytest.mark.parametrize(
    ("step", "held"),
    [
        (keeps_the_first, None),
        (keeps_the_last, None),
        (keeps_its_noise, None),
        (allocates_late, None),
        (grows, torch.zeros(0)),
        (lambda self, x: setattr(self, "held", torch.ones(len(self.held) + 1)) or x, torch.zeros(1)),
        (lambda self, x: self.held.append(x) or sum(self.held), []),
        (lambda self, x: x + self.held.pop(), [torch.zeros(2), torch.ones(2)]),
    ],
)
def test_tensors_that_cannot_be_state_are_refused(step, held):
    module = Holding(step, held=held)
    with pytest.raises(tx.UnsupportedError, match="keeps tensors in 'held'"):
        trace(module)
    assert repr(module.held) == repr(held)


def test_a_tensor_that_is_only_stored_gets_a_warning():
    module = Holding(lambda self, x: setattr(self, "features", x + 1) or x * 2)
    with pytest.warns(UserWarning, match="stores tensors in 'features'"):
        trace(module)
    assert not hasattr(module, "features")


def test_caches_are_not_state(device):
    @functools.cache
    def ramp(count):
        return torch.arange(count)

    def cached(self, x):
        if len(x) > self.length:
            self.length, self.mask = len(x), (x.new_ones(2, 2).tril() * torch.tensor([1, 2]), self.gain.T)
        self.total += x
        self.last_shape, self.previous = x.shape, self.previous + x
        return x * self.mask[0] + self.mask[1] + self.total * self.previous + ramp(2)

    tensors = {name: torch.randn(2, 2) for name in ("gain", "total", "previous")}
    check(Holding(cached, ["total"], length=0, **tensors), (2, 2), device=device, calls=3)


def test_tensors_in_replaced_containers_are_state(device):
    def recur(self, x):
        self.pair = (self.pair[1] + x, self.pair[0] * 2)
        self.recent = [*self.recent[1:], x]
        self.ring.append(x * 3)
        self.a, self.b = self.b.add_(x), self.a
        return self.pair[0] + self.recent[0] + self.ring[0] + self.a

    pair, recent, ring, (a, b) = ([torch.randn(2), torch.randn(2)] for _ in range(4))
    module = Holding(recur, pair=tuple(pair), recent=recent, ring=collections.deque(ring, 2), a=a, b=b)
    check(module, 2, device=device, calls=4)


def test_a_global_tensor_is_state(device):
    def accumulate(self, x):
        global TOTAL
        TOTAL = TOTAL + x
        return TOTAL

    ex = tx.compile(Holding(accumulate), (torch.ones(2, 2),), device=device)
    assert [ex(torch.ones(2, 2))[0, 0].item() for _ in range(3)] == [1, 2, 3]
    assert list(ex.state) == ["TOTAL"] and not TOTAL.any()


def test_a_global_that_shares_an_attributes_name_is_not_a_holder(device):
    def accumulate(self, x):
        self.TOTAL = self.TOTAL + x
        return self.TOTAL

    module = Holding(accumulate)
    module.TOTAL = TOTAL
    check(module, (2, 2), device=device, calls=2)


def ties(self, x):
    self.a += x
    y, self.b = self.a - self.b, self.a
    return y


def ties_a_view(self, x):
    self.b += x
    y, self.b = self.a - self.b, self.a.T
    return y


def ties_a_call_ahead(self, x):
    self.c += x
    y = self.c - self.d
    self.c, self.d = self.a, self.b
    self.a = self.b = x * 2
    return y


@pytest.mark.parametrize("buffers", ["", "abcd"])
@pytest.mark.parametrize("step", [ties, ties_a_view, ties_a_call_ahead])
def test_tensors_that_a_call_ties_and_writes_are_refused(step, buffers):
    with pytest.raises(tx.UnsupportedError, match="'a', 'b' share storage"):
        trace(Holding(step, buffers, **{name: torch.zeros(2, 2) for name in "abcd"}))


def test_tensors_may_be_tied_if_they_are_not_written(device):
    def step(self, x):
        self.a = self.b = self.a + self.b * x
        return self.a

    check(Holding(step, "ab", a=torch.randn(2), b=torch.randn(2)), 2, device=device, calls=3)


@pytest.mark.parametrize(
    ("step", "buffers", "name"),
    [
        (lambda self, x: self.a.t_() + x, "a", "a"),
        (lambda self, x: self.a.add_(1).t_() + x, "a", "a"),
        (lambda self, x: self.a.unsqueeze_(0) + x, "a", "a"),
        (lambda self, x: x.t_() + 1, "", "x"),
    ],
)
def test_a_layout_changed_in_place_is_refused(step, buffers, name):
    module = Holding(step, buffers, a=torch.zeros(2, 2))
    for source in (module, torch.export.export(copy.deepcopy(module), (torch.ones(2, 2),))):
        with pytest.raises(tx.UnsupportedError, match=f"shape or strides of '{name}'"):
            trace(source)
    assert module.a.stride() == (2, 1)


@pytest.mark.parametrize("step", [lambda self, x: self.a.t_() + x, lambda self, x: x.unsqueeze_(0) + 1])
def test_so_is_a_layout_change_that_export_fails_on(step):
    with pytest.raises(tx.UnsupportedError, match="shape or strides"):
        trace(Holding(step, a=torch.zeros(2, 2)))


def test_a_layout_that_is_put_back_is_no_change(device):
    def step(self, x):
        y = self.a.t_() + x
        return y + self.a.t_()

    module = Holding(step, "a", a=torch.randn(2, 2))
    check_calls(tx.compile(trace(module), device=device), module, [(torch.randn(2, 2),)] * 2, device)


def test_the_counter_of_a_sliding_cache_is_refused():
    from transformers import StaticCache

    model, _ = zoo.build("mistral")
    cache = StaticCache(config=model.config, max_cache_len=8)
    cache.early_initialization(1, 1, 16, model.dtype, model.device)
    with pytest.raises(tx.UnsupportedError, match=r"Python state in 'cache\.layers\.0\."):
        from_torch(lambda x: model(x, past_key_values=cache).logits, (torch.ones(1, 1, dtype=torch.int64),))


@pytest.mark.parametrize("name", ["gru", "multihead", *(pytest.param(n, marks=long) for n in zoo.REQUIRED)])
def test_ordinary_models_get_no_warning(name):
    module, make_inputs = zoo.build(name)
    assert from_torch(module, make_inputs()).outputs
