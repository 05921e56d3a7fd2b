"""Aims at each algebraic rewrite with infinities, NaN, hidden rows, extreme magnitudes and empty axes.

Each case is one function that runs on torch's tensors and on a builder's values alike. Its numbers are
small integers times powers of two, so no order of addition changes a product, and ties are common.
`FUZZ_SEEDS=1000:5000` makes the long test run those seeds.
"""

import math
import os
import random
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx

INF, NAN, MIN = math.inf, math.nan, torch.finfo(torch.float32).min
SPECIALS = (INF, -INF, NAN)


@dataclass
class Case:
    function: object  # Takes a function that makes a constant of a tensor, and then the inputs.
    inputs: list
    dynamic: dict = field(default_factory=dict)  # For some inputs, by position, the axis of the size "n".
    precision: str | None = None
    tolerance: float = 1e-5


def integers(*shape, most=3, dtype=torch.float32):
    return torch.randint(-most, most + 1, shape).to(dtype)


def spoiled(rng, x, values=SPECIALS):
    """`x`, half the time with one or two of `values` in it."""
    for _ in range(rng.choice([0, 0, 1, 2]) if x.numel() else 0):
        x.view(-1)[rng.randrange(x.numel())] = rng.choice(values)
    return x


def visible(rng, rows, keys):
    """A mask that may hide the future, whole rows, or all but one end of the keys."""
    everything, position = torch.ones(rows, keys, dtype=torch.bool), torch.arange(keys).expand(rows, keys)
    edge = rng.randint(0, keys)
    masks = [everything.tril(), ~everything, position < edge, position >= edge, torch.rand(rows, keys) < 0.5]
    mask = rng.choice([*masks, masks[0], masks[0] & masks[3]]).clone()
    if rng.random() < 0.2:
        mask[rng.randrange(rows)] = False
    return mask


def attention(rng):
    rows, keys = rng.choice(
        [
            (1, 7),
            (5, 5),
            (20, 70),
            (70, 70),
            (3, 0),
            (3, 1),
            (1, 2050),
            (2, 2500),
            (1, 300),
            (300, 300),
            (40, 330),
        ]
    )
    dtype = rng.choice([torch.float32] * 4 + [torch.float64] * (keys < 100))
    q, k, v = (integers(2, length, 4, dtype=dtype) for length in (rows, keys, keys))
    style = rng.choice(["plain", "fill", "fill", "fill", "add", "fill and add", "fused"])
    fill = rng.choice([-INF, MIN, -1e9, -65504.0, -1e4, -30.0])
    # The first channel moves every score of a row by the same amount, to where a fill competes with it.
    offset = rng.choice([0, 0, -32, -1e4, -4e4, 4e4, -(2.0**20)])
    q[..., 0], k[..., 0] = offset * torch.randint(2, (2, rows)), 1
    if style == "fill" and rng.random() < 0.3:
        q = integers(2, rows, 4, dtype=dtype) * 2.0 ** rng.choice([31, 60])
    # A NaN or an infinity at a hidden key need not spread, so only a fill or no mask has them in the keys.
    if style in ("plain", "fill"):
        spoiled(rng, k)
    # With no keys, torch's fused op spreads one query's NaN to every row, where a sum of nothing is 0.
    if keys or style != "fused":
        spoiled(rng, q, SPECIALS if style == "plain" else [NAN] if style != "fill and add" else [0])
    keep, padding = visible(rng, rows, keys), torch.rand(keys) < 0.7
    scale, cap, clears_nan = rng.choice([1, 0.25]), rng.random() < 0.15, rng.random() < 0.25
    is_constant = rng.random() < 0.6

    def additive(mask, value):
        return mask.to(dtype).masked_fill(~mask, value).masked_fill(mask, 0)

    def function(constant, q, k, v, given):
        mask = constant(keep) if is_constant else given
        if style == "fused":
            owner = F if isinstance(q, torch.Tensor) else q.builder
            return owner.scaled_dot_product_attention(q, k, v, additive(mask, fill), scale=scale)
        scores = q @ k.mT * scale
        scores = scores.tanh() * 8 if cap else scores
        scores = scores.masked_fill(~mask, fill) if "fill" in style else scores
        if "add" in style:
            scores = scores + (additive(mask, fill) if style == "add" else additive(constant(padding), MIN))
        weights = scores.softmax(-1)
        return (weights.masked_fill(weights.isnan(), 0) if clears_nan else weights) @ v

    dynamic = {1: 1, 2: 1, 3: 1} if not is_constant and style != "fill and add" and rng.random() < 0.5 else {}
    return Case(function, [q, k, v, keep], dynamic)


def split_reduction(rng):
    kind = rng.choice(["sum", "prod", "amax", "amin", "argmax", "argmin", "logsumexp", "softmax"])
    length = rng.choice([1, 33_001, 40_000, 0 if kind in ("sum", "prod") else 2])
    x = integers(2, length) if kind != "prod" else torch.randint(2, (2, length)) * 2.0 - 1
    if kind not in ("sum", "prod"):
        x[0] = rng.choice([x[0], x[0] * 2.0**125, -INF, INF, MIN])
    return Case(
        lambda _, x: getattr(x, kind)(-1), [spoiled(rng, x, (*SPECIALS, 0))], rng.choice([{}, {0: 1}])
    )


def product(rng):
    """GEMV, split-K and merged products."""
    rows, depth = rng.choice([(1, 40), (2, 0), (0, 8), (5, 1), (5, 1024), (5, 24)])
    x = spoiled(rng, integers(rows, depth) * 2.0 ** rng.choice([0, -100, 100]))
    weights = [spoiled(rng, integers(depth, 8)) for _ in range(rng.choice([1, 3]))]
    bias = spoiled(rng, integers(8))

    def function(constant, x):
        first, *others = (x @ constant(each) for each in weights)
        biased = (first + constant(bias)).amax(-1)
        return (biased, *others) if others else biased

    return Case(function, [x], rng.choice([{}, {0: 0}]))


def epilogue(rng):
    """The source's own values stay in range, but a weight times the scales may not."""
    dtype, reach = rng.choice([(torch.float32, 100), (torch.float16, 10), (torch.float64, 900)])
    size = rng.choice([-reach, 0, reach])
    x = spoiled(rng, integers(rng.choice([1, 4]), 6, most=1, dtype=dtype) * 2.0**-size)
    weight = spoiled(rng, integers(6, 5, dtype=dtype) * 2.0**size)
    scale = integers(5, dtype=dtype).sign() * 2.0 ** rng.choice([-reach, 0, 1, reach])
    steps = [(rng.choice(["mul", "div"]), scale), (rng.choice(["add", "sub"]), integers(5, dtype=dtype))]
    steps = [(name, spoiled(rng, operand)) for name, operand in rng.sample(steps, 2)]

    def function(constant, x):
        y = x @ constant(weight)
        for name, operand in steps:
            y = getattr(y, name)(constant(operand))
        return y

    return Case(function, [x], tolerance=2 * torch.finfo(dtype).eps)


def top_k(rng):
    length, largest = rng.choice([1, 7, 129, 300]), rng.random() < 0.5
    k, dtype = min(rng.choice([0, 1, 2, 5]), length), rng.choice([torch.float32, torch.float16, torch.int64])
    ends = SPECIALS if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    x = integers(2, length, dtype=dtype)
    x[0] = rng.choice([x[0], *ends])

    def function(_, x):
        if isinstance(x, torch.Tensor):  # Torch's top-k may take any of several equal elements.
            return tuple(each[:, :k] for each in x.sort(dim=-1, descending=largest, stable=True))
        return tuple(x.topk(k, largest=largest))

    return Case(function, [spoiled(rng, x, ends)], rng.choice([{}, {0: 1}]) if k <= 1 else {})


def folding(rng):
    """Chains with neutral and absorbing operands, of which some are folded and some simplified away."""
    x = torch.tensor([0.0, -0.0, 1.5, -2, INF, -INF, NAN, MIN, 1e-45])
    steps = []
    for _ in range(4):
        operand = torch.full_like(x, rng.choice([0.0, -0.0, 1.0, -1.0, *SPECIALS]))
        steps.append((rng.choice(["add", "sub", "mul", "div"]), spoiled(rng, operand), rng.random() < 0.5))
    through = rng.choice([torch.float64, torch.float16, torch.float32])

    def function(constant, given):
        results = []
        for y in given, constant(x):
            for name, operand, is_first in steps:
                y = getattr(y, name)(constant(operand)) if is_first else getattr(constant(operand), name)(y)
                results += [y, y.reciprocal().sign().nan_to_num()]  # The latter shows the sign of a zero.
                y = y.to(through).to(torch.float32)
        return tuple(results)

    return Case(function, [x])


def narrowed(rng):
    """The half type holds every factor exactly, but not the results, nor what else the graph reads."""
    precision = rng.choice(["float16", "bfloat16"])
    x = spoiled(rng, integers(rng.choice([1, 4]), 64).abs() * 2.0 ** rng.choice([0, 9]))
    weight = integers(64, 4, most=100).abs() * 2.0 ** rng.choice([0, 7, -40, 40])
    table, ids = 4000 + torch.arange(32.0).view(8, 4), torch.randint(8, (len(x),))
    values = integers(6, 4, most=100) * 2.0**9

    def function(constant, x, ids):
        y, rows = x @ constant(weight), constant(table).index_select(0, ids)
        averaged = (rows * 0 @ constant(values).mT).softmax(-1) @ constant(values)
        return y / 1024, (y + rows).relu() - y, rows - 4000, averaged + 1

    return Case(function, [x, ids], precision=precision)


KINDS = [
    attention,
    split_reduction,
    attention,
    product,
    attention,
    epilogue,
    top_k,
    attention,
    folding,
    narrowed,
]


def check(seed, device, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    case = KINDS[seed % len(KINDS)](rng)
    if rng.random() < 0.5 and max(x.numel() for x in case.inputs) < 10_000:
        monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    g, values = tx.GraphBuilder(), []
    for i, x in enumerate(case.inputs):
        shape = list(x.shape)
        if i in case.dynamic:
            shape[case.dynamic[i]] = g.dim("n", min=min(shape[case.dynamic[i]], 1))
        values.append(g.input(f"x{i}", shape, x.dtype))
    results = case.function(g.constant, *values)
    graph = g.build(*(results if isinstance(results, tuple) else [results]))
    executor = tx.compile(graph, device=device, precision=case.precision)
    torch.testing.assert_close(
        executor(*case.inputs),
        case.function(lambda x: x, *case.inputs),
        rtol=case.tolerance,
        atol=case.tolerance * (KINDS[seed % len(KINDS)] in (attention, split_reduction)),
        equal_nan=True,
        check_device=False,
        msg=lambda message: f"{message}\n{executor.program.graph}",
    )


@pytest.mark.parametrize("seed", range(50))
def test_a_rewrite_matches_eager_torch_on_extreme_values(seed, device, monkeypatch):
    check(seed, device, monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FUZZ_SEEDS", "50:200").split(":"))))
def test_many_rewrites_match_eager_torch_on_extreme_values(seed, device, monkeypatch):
    check(seed, device, monkeypatch)
