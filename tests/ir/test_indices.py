import math
import random

import pytest
import torch

from tritonexec.ir.primitives import Expand, Permute, Remap, Reshape, Slice
from tritonexec.ir.specialise import map_expressions
from tritonexec.ir.symbolic import algebra
from tritonexec.ir.symbolic.expr import Symbol, Var
from tritonexec.ir.symbolic.indices import flatten, loop_index, product, unflatten
from tritonexec.ir.types import TensorType

b, n, w = Symbol("b", 1, 64), Symbol("n", 1, 512), Symbol("w", 0)
SIZES = {"b": 2, "n": 3, "w": 5}
SHAPES = [
    (2, 3, 4),
    (8, 1, 56, 56, 64),
    (b, n, 12, 64),
    (b, 3, n, w),
    (n, n, n),
    (b, n + 1, 4),
    (b, 8, (n + 1) // 2, (w + 1) // 2),
    (2, n + 1, w + 2, 3),
    (b, (n - 1) // 2 + 1, (w + 3) // 4 + 1, 16),
    (b, 2 * n, 6),
    (b, n + w, 2),
    (4, algebra.minimum(n, 64), 8),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_flattening_undoes_unflattening(shape):
    position = Var("p", product(shape))
    assert flatten(unflatten(position, shape), shape) == position


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_unflattening_undoes_flattening(shape):
    index = loop_index(shape)
    assert unflatten(flatten(index, shape), shape) == index


@pytest.mark.parametrize(
    ("height", "width"), [(56, 56), (7, 5), (n, w), (n, 8), (n + 1, w + 2), ((n + 1) // 2, (w + 1) // 2)]
)
@pytest.mark.parametrize("batch", [1, 8, b])
def test_channels_last_offsets_of_a_convolution_are_plain(batch, height, width):
    area = height * width
    row, c = Var("m", batch * area), Var("c", 64)
    offset = row // area * area * 64 + row // width % height * width * 64 + row % width * 64 + c
    assert offset == row * 64 + c


def test_heads_split_and_join():
    head, d, column = Var("h", 12), Var("d", 64), Var("c", 768)
    assert ((head * 64 + d) // 64, (head * 64 + d) % 64) == (head, d)
    assert (768 + head * 64 + d) // 64 == head + 12
    assert column // 64 * 64 + column % 64 == column
    assert (Var("g", b * 12) * 64 + d) // 768 == Var("g", b * 12) // 12


def concrete(value):
    return map_expressions(
        value, lambda x: algebra.substitute(x, {each: SIZES[each.name] for each in (b, n, w)})
    )


def random_view(rng, shape, factors):
    axis = rng.randrange(len(shape))
    size, index = shape[axis], loop_index(shape)
    kind = rng.choice(["reshape", "reshape", "permute", "permute", "slice", "expand", "roll"])
    if kind == "reshape" and product(factors) == product(shape):
        groups = [[] for _ in range(rng.randint(1, 4))]
        for factor in factors:
            rng.choice(groups).append(factor)
        return Reshape(tuple(map(product, groups)))
    if kind == "slice":
        every_other = Slice(axis, 0, (size + 1) // 2, 2)
        return rng.choice([Slice(axis, size - 1, size, -1), every_other, Slice(axis, size // 2, 1)])
    if kind == "expand":
        return Expand(tuple(rng.choice([2, n]) if size == 1 else size for size in shape))
    if kind == "roll":
        return Remap(shape, (*index[:axis], (index[axis] - 2) % size, *index[axis + 1 :]))
    return Permute(tuple(rng.sample(range(len(shape)), len(shape))))


def read(x, index, shape):
    """The elements of `x` at `index`, for every point of a loop over `shape`."""
    shape = concrete(shape)
    grids = torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    points = SIZES | {f"i{axis}": grid for axis, grid in enumerate(grids)}
    positions = [torch.as_tensor(algebra.evaluate(each, points)).expand(shape) for each in index]
    assert all(each.min() >= 0 for each in positions)
    return x[tuple(positions)]


def check_chain(seed):
    rng = random.Random(seed)
    factors = rng.choices([2, 2, 3, 4, b, n, n + 1, (w + 1) // 2], k=rng.randint(2, 4))
    types, views = [TensorType(tuple(factors), torch.int64)], []
    x = y = torch.arange(math.prod(concrete(types[0].shape))).view(concrete(types[0].shape))
    for _ in range(rng.randint(1, 5)):
        views.append(random_view(rng, types[-1].shape, factors))
        types.append(views[-1].infer(types[-1]))
        y = concrete(views[-1]).evaluate(y)

    backward = loop_index(types[-1].shape)
    for view, source in reversed(list(zip(views, types))):
        backward = view.source_index(backward, source.shape)
    assert torch.equal(read(x, backward, types[-1].shape), y), (seed, views)

    forward = loop_index(types[0].shape)
    for view, source in zip(views, types):
        forward = forward and view.result_index(forward, source.shape)
    assert forward is None or torch.equal(read(y, forward, types[0].shape), x), (seed, views)


def test_chains_of_views_index_as_torch_does():
    for seed in range(400):
        check_chain(seed)
