"""Every reshaping op against eager torch. One expression serves both: `t` is torch, or a builder."""

import contextlib
import functools
import re

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx
from tests.builder.ops.comparing import Case, as_list, both_engines, check, counting
from tritonexec.builder import OPS
from tritonexec.ir.primitives.reference import evaluate
from tritonexec.ir.types import dtype_name

MODULES = ("shapes", "slicing", "joining", "factories")

# `x` has the shape [n, 4, 6].
EXPRESSIONS = """
x.reshape(-1, 8); x.view(-1); x.reshape_as(x.mT); x.flatten()
x.flatten(0, 1); x.ravel(); x.unflatten(2, (2, -1))
x[:, :1, None].squeeze(1); x[:, :1, None].squeeze((1, 2))
x.squeeze(1); x.sum(0)[:1].squeeze(); x.unsqueeze(-1)
x.permute(2, 0, 1); x.transpose(0, -1); x.flatten(1).t()
x.movedim((0, 1), (2, 0)); x.contiguous(); x.clone()
x[:, :1].expand(2, -1, 3, 6); x[:, :1].expand_as(x); x.repeat(2, 2, 1, 3); x.tile(2); x.repeat(1, 0, 1)
x.repeat_interleave(3, 1); x.repeat_interleave(2); x.flip(0, 2)
x.flip(dims=[1]); x.fliplr(); x.flipud(); x.rot90()
x.rot90(-1, (2, 1))
x.roll(2, 2); x.roll((-1, 9), (0, 1)); x.roll(5)
x.roll((1, 2), (1, 1)); x.unfold(2, 3, 2); x.unfold(1, 4, 1)
x.diagonal(); x.diagonal(1, 1, 2); x.diagonal(-2, 2, 0); x.diagonal(9, 1, 2)
t.pixel_shuffle(x.transpose(0, 1), 2); t.pixel_unshuffle(x, 2); t.channel_shuffle(x, 2)
x[1:]; x[:-1]; x[::2]; x[-9:99, 1::3]; x[..., 4:2]; x[:, -1]
x[None, ..., None, 2]; x[:, [2, 0], 1:]; x[:, 1, [0, -1]]
x.narrow(2, -3, 2); x.select(1, -2); t.slice(x, 2, 1, 2**63 - 1, 2); t.getitem(x, ...)
x.split(4, 2); x.split([1, 0, 3], 1); x.chunk(3, 1); x.chunk(4, 2)
x.tensor_split(4, 2); x.tensor_split([1, 9], 1)
x.unbind(1); t.cat([x, x[:1], x]); t.cat([x, x > 3, x[..., :0]], -1); t.cat([x]); t.cat([x, t.zeros(0)], 1)
t.stack([x, x.flip(1)], -1); t.hstack([x, x]); t.vstack([x, x])
t.pad(x, (1, 2)); t.pad(x, (-1, 2, 0, 1, 2, 0), value=7)
t.pad(x, (-2, -1)); t.pad(x, (5, 2, 1, 3), "reflect")
t.pad(x, (7, 0, 1, 2), "replicate"); t.pad(x, (6, 2, 0, 1), "circular"); t.pad(x, (-1, 2), "reflect")
t.pad(x, (2, -3), "replicate"); t.pad(x, (-1, 2), "circular")
x.tril(); x.triu(1); x.tril(-2); x.transpose(0, 2).triu(-1)
x.slice_scatter(x[:, :2].flip(2), 1, 1, 3)
x.slice_scatter(x[..., :2], 2, 1, None, 3)
x.slice_scatter(x[1:], 0, 0, -1)
x.select_scatter(x[:, 0], 1, -1)
x.diagonal_scatter(x[..., 0], 1, 1, 2)
x.diagonal_scatter(x[:, 0, :3], -3, 2, 1)
x.diag_embed(); x.diag_embed(-1, 0, 2); x[:, 0, 0].diag(1); x[..., 0].diag(-1)
t.full(x.shape, 2.5); t.full((), True); t.zeros(2, x.shape[0])
t.ones((3,), dtype=x.dtype); t.eye(x.shape[0], 2)
t.full_like(x, 3); t.zeros_like(x); t.ones_like(x, dtype=torch.int8); x.float() * x.shape[0]
t.arange(x.shape[0]); t.arange(7, -2, -3); t.arange(0.5, 2, 0.25)
t.arange(x.shape[0], 0, -2, dtype=torch.int32)
t.linspace(-1, 3, 5); t.linspace(2, 5, 1)
"""
RANK_0 = """
x.reshape(1, 1); x.flatten(); x.squeeze(0); x.unsqueeze(0)
x.permute(()); x.t(); x.expand(2, 3); x.repeat(2); x.flip(0)
x.roll(1); x.repeat_interleave(2); x.unfold(0, 1, 1); x[None]; x[...]
t.stack([x, x]); t.hstack([x, x]); x.movedim(0, 0)
"""


class Torch:
    """Torch's functions under the names that the builder has for them."""

    pad, slice, getitem = staticmethod(F.pad), torch.ops.aten.slice, staticmethod(torch.Tensor.__getitem__)

    def __getattr__(self, name):
        return getattr(torch, name)


def expressions(text):
    return [each.strip() for each in re.split("[;\n]", text) if each.strip()]


def compute(expression, t, x):
    return eval(expression, {"t": t, "x": x, "torch": torch})


def cases(text, x):
    return [
        Case(each, functools.partial(compute, each), (x,), compute(each, Torch(), x), exact=True)
        for each in expressions(text)
    ]


def test_every_op_is_covered():
    ops = {
        each.__name__.rstrip("_") for each in OPS.values() if each.__module__.rpartition(".")[2] in MODULES
    }
    assert not ops - set(re.findall(r"\.(\w+)\(", EXPRESSIONS))


@both_engines
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8], ids=dtype_name)
def test_views(dtype, device, compiled):
    check(cases(EXPRESSIONS, counting(3, 4, 6, dtype=dtype)), device, compiled)


@both_engines
def test_rank_0(device, compiled):
    check(cases(RANK_0, torch.tensor(5.0)), device, compiled)


@both_engines
def test_empty(device, compiled):
    defined = []
    for each in expressions(EXPRESSIONS):
        if "unshuffle" not in each:  # Torch forgets to reshape an empty tensor.
            with contextlib.suppress(RuntimeError):
                defined += cases(each, counting(0, 4, 6))
    assert len(defined) > 90
    check(defined, device, compiled)


@both_engines
def test_one_graph_serves_every_size(device, compiled):
    texts = expressions(EXPRESSIONS)
    for batch in (texts[start : start + 16] for start in range(0, len(texts), 16)):
        g = tx.GraphBuilder()
        x = g.input("x", (g.dim("n", max=8), 4, 6))
        outputs = [(each, value) for each in batch for value in as_list(compute(each, g, x))]
        graph = g.graph(outputs)
        executor = compiled and tx.compile(graph, device=device)
        for n in (1, 2, 5):
            x = counting(n, 4, 6)
            results = executor(x.to(device)) if compiled else evaluate(graph, [x])
            expected = [value for each in batch for value in as_list(compute(each, Torch(), x))]
            for (name, _), actual, wanted in zip(outputs, results, expected, strict=True):
                torch.testing.assert_close(actual.cpu(), wanted, rtol=0, atol=0, msg=f"{name} at n = {n}")


@both_engines
def test_bits_as_another_width(device, compiled):
    bits = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    dtypes = (torch.uint8, torch.int16, torch.float32, torch.int64)
    views = [(bits.view(source), target) for source in dtypes for target in dtypes]
    views += [(counting(2, 4), torch.bfloat16), (bits > 0, torch.int32), ((bits > 0).short(), torch.bool)]
    check([each for x, dtype in views for each in cases(f"x.view({dtype})", x)], device, compiled)
