"""A Python branch on a tensor that is made of constants is taken at compile time."""

import copy

import pytest
import torch
from torch.export import Dim

import tritonexec as tx
from tests.frontends.torch.checks import check_calls, on
from tests.frontends.torch.test_side_effects import Holding, trace


def gated(self, x):
    return x * 2 if self.flag else x


def normalised(self, x):
    std = torch.as_tensor([0.5, float(self.flag)], dtype=x.dtype, device=x.device)
    return x if (std == 0).any() else x / std


def edited(self, x):
    mask = x.new_zeros(3)
    before = mask.sum() > 0
    mask[1:] += self.flag
    return x + (1 if before else 2) + (10 if mask[2] else 20)


STEPS = [
    gated,
    normalised,
    edited,
    lambda self, x: x * 2 if self.flag.item() and self.weight.sum() > 0 else x - 1,
    lambda self, x: sum(x + n for n in range(int(self.flag) + 1)),
    lambda self, x: x * 2 if (self.weight * self.flag).tolist()[0] > 0.25 else x,
    lambda self, x: x * 2 if torch.equal(self.weight * self.flag, self.weight) else x,
    lambda self, x: x * 2 if torch.allclose(self.weight[:1], self.flag.float()) else x,
    lambda self, x: x * (2 if torch.arange(4, device=x.device).max() > 2 else 3) * self.weight.tolist()[1],
]


def module_of(step, flag, buffers=("flag", "weight"), device="cpu"):
    return Holding(
        step, buffers, flag=torch.tensor(flag).to(device), weight=torch.tensor([1.0, 2]).to(device)
    )


@pytest.mark.parametrize("buffers", [(), ("flag", "weight")], ids=["attributes", "buffers"])
@pytest.mark.parametrize("step", STEPS)
def test_the_branch_is_eagers(device, step, buffers):
    for flag in False, True:
        shapes, example = [{0: Dim("rows")}], on(device, (torch.ones(3, 2),))
        ex = tx.compile(module_of(step, flag, buffers, device), example, dynamic_shapes=shapes, device=device)
        check_calls(ex, module_of(step, flag, buffers), [(torch.randn(4, 2),)], device)


def writes_later(self, x):
    y = gated(self, x)
    self.flag.fill_(False)
    return y


def assigns_later(self, x):
    y, self.flag = gated(self, x), ~self.flag
    return y


@pytest.mark.parametrize("buffers", [(), ("flag",)])
@pytest.mark.parametrize("step", [writes_later, assigns_later])
def test_a_flag_that_the_source_changes_is_refused(step, buffers):
    module = module_of(step, True, buffers)
    with pytest.raises(tx.UnsupportedError, match="changes 'flag'"):
        trace(module)
    assert module.flag


@pytest.mark.parametrize(
    "condition",
    [
        lambda self, x: self.flag & (x.sum() > 0),
        lambda self, x: torch.rand(()) > 0.5,
        lambda self, x: torch.zeros(2).copy_(x[0])[0],
        lambda self, x: torch.equal(self.weight, x[0]),
        lambda self, x: self.weight[0].item() > x.sum().item(),
    ],
)
def test_a_branch_on_an_input_or_a_draw_is_refused(condition):
    with pytest.raises(tx.UnsupportedError, match="takes a branch"):
        trace(module_of(lambda self, x: x if condition(self, x) else -x, True))


def test_the_flag_keeps_its_value(device, tmp_path):
    module = module_of(lambda self, x: gated(self, x) + self.weight, True)
    compiled = tx.compile(module, (torch.ones(2),), device=device)
    compiled.save(tmp_path / "gated.tx")
    for ex in compiled, tx.load(tmp_path / "gated.tx", device):
        with pytest.raises(tx.UnsupportedError, match="'flag' have shaped the graph"):
            ex.load_params({"flag": torch.tensor(False)})
        other = copy.deepcopy(module)
        other.weight += 1
        ex.load_params(other.state_dict())
        check_calls(ex, other, [(torch.randn(2),)], device)


def test_the_flag_is_not_shared_with_an_executor_that_writes_it(device):
    module, x = module_of(gated, True), (torch.ones(2),)

    def clears(x):
        return module.flag.fill_(False) + x

    for first, second in (module, clears), (clears, module):
        with pytest.raises(tx.Error, match="'flag' have shaped"):
            tx.compile(second, x, share=tx.compile(first, x, device=device))
    with pytest.raises(tx.Error, match="'flag' have shaped"):
        tx.compile(module_of(gated, False), x, share=tx.compile(module, x, device=device))
    check_calls(tx.compile(module, x, share=tx.compile(module, x, device=device)), module, [x], device)
