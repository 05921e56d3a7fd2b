"""Random chains of pointwise ops and views give eager torch's result, in one launch."""

import functools
import math
import random

import pytest
import torch

import tritonexec as tx
from tests.builder.ops.comparing import run
from tests.builder.ops.test_views import Torch, compute

DTYPES = ("torch.float32", "torch.float16", "torch.bfloat16", "torch.int32", "torch.int64", "torch.int16")
MAX_ELEMENTS = 2000


def random_shape(rng, count):
    shape = []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([size for size in range(1, count + 1) if count % size == 0] or [2]))
        count //= shape[-1]
    return [*shape, count]


def random_step(rng, shape):
    """An expression in `x`, which torch may refuse. Each rounds as torch does, so results must be equal."""
    rank = len(shape)
    axis, other = rng.randrange(rank or 1), rng.randrange(rank or 1)
    few = functools.partial(rng.randint, -2, 3)
    return rng.choice(
        [
            f"x.reshape({random_shape(rng, math.prod(shape))})",
            f"x.permute({rng.sample(range(rank), rank)})",
            f"x.transpose({axis}, {other}).flatten()",
            f"x.unsqueeze({axis}).expand({[*shape[:axis], 2, *shape[axis:]]})",
            f"x[{':, ' * axis}{few()}:{rng.choice([None, -1, 5])}:{rng.randint(1, 3)}]",
            f"x.select({axis}, {few()})",
            f"x.flip({axis})",
            f"x.roll({few()}, {axis})",
            f"x.repeat({[rng.randint(1, 2) for _ in shape]})",
            f"x.repeat_interleave(2, {axis})",
            f"x.unfold({axis}, 2, {rng.randint(1, 2)})",
            f"x.diagonal({few()}, {axis}, {other})",
            f"x.tril({few()})",
            f"t.cat([x, -x[{':, ' * axis}1:], x.flip({other})], {axis})",
            f"t.stack([x + 1, x], {axis})",
            f"t.pad(x, {[few() for _ in range(2 * min(rank, 2))]}, value=3)",
            f"t.pad(x, [{few()}, {few()}], {rng.choice(['reflect', 'replicate'])!r})",
            f"t.pad(x, [{abs(few())}, {abs(few())}], 'circular')",
            f"x.slice_scatter(x[{':, ' * axis}1::2] * 2, {axis}, 1, None, 2)",
            f"x + x.flip({axis})",
            f"x - x[{':, ' * axis}:1]",
            f"x + t.arange({shape[-1] if shape else 1})",
            f"x.to({rng.choice(DTYPES)})",
            rng.choice(["x * 2", "x.relu()", "3 - x", "x % 5", "x // 2", "x.where(x > 1, x.abs() + 1)"]),
        ]
    )


def random_chain(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 4))]
    start = torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(seed)).to(
        eval(rng.choice(DTYPES))
    )
    x, steps, length = start, [], rng.randint(2, 7)
    while len(steps) < length:
        step = random_step(rng, list(x.shape))
        try:
            result = compute(step, Torch(), x).clone(memory_format=torch.contiguous_format)
        except (RuntimeError, IndexError, ValueError):
            continue
        if result.numel() <= MAX_ELEMENTS and result.ndim <= 6 and (result.numel() or rng.random() < 0.1):
            x, steps = result, [*steps, step]
    return start, steps, x


def graph_of(start, steps):
    g = tx.GraphBuilder()
    x = g.input("x", start.shape, start.dtype)
    return g.build(functools.reduce(lambda x, step: compute(step, g, x), steps, x))


def require_equal(actual, expected, seed, steps):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, msg=lambda why: f"seed {seed}: {steps}\n{why}"
    )


def test_the_reference_agrees_with_torch():
    for seed in range(400):
        start, steps, expected = random_chain(seed)
        require_equal(*run(graph_of(start, steps), [start], "cpu", compiled=False), expected, seed, steps)


@pytest.mark.parametrize(
    "first",
    [pytest.param(0, marks=pytest.mark.core), 25, 50, 75]
    + [pytest.param(first, marks=pytest.mark.long) for first in range(100, 300, 25)],
)
def test_a_chain_is_one_launch(first, device):
    for seed in range(first, first + 25):
        start, steps, expected = random_chain(seed)
        executor = tx.compile(graph_of(start, steps), device=device)
        require_equal(executor(start.to(device)).cpu(), expected, seed, steps)
        assert len(executor.plan.launches) <= 1, f"seed {seed}: {steps}"
        assert executor.plan.arena_bytes == 0, f"seed {seed}: {steps}"
