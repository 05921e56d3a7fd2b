"""The algebra against brute force: every expression is built twice, once on arrays of all its values."""

import operator
import pickle
import random

import numpy as np
import pytest

from tritonexec.ir.symbolic import algebra
from tritonexec.ir.symbolic.expr import Symbol, Var, lower, upper
from tritonexec.ir.symbolic.indices import at_least, less

n, m, s = Symbol("n", 1, 7), Symbol("m", 2), Symbol("s", -4, 3)
i, j, k, h = Var("i", 12), Var("j", 4), Var("k", n), Var("h", n * m)

_axes = {"n": (1, 2, 3, 4, 7), "m": (2, 3, 6), "s": (-4, -1, 0, 3), "i": range(12), "j": range(4)}
_axes |= {"k": (0, 1, 2, 3, 6), "h": (0, 1, 2, 5, 8, 11, 17, 41)}
_grid = dict(zip(_axes, (each.ravel() for each in np.meshgrid(*_axes.values()))))
_valid = np.flatnonzero((_grid["k"] < _grid["n"]) & (_grid["h"] < _grid["n"] * _grid["m"]))[::7]
POINTS = {name: values[_valid] for name, values in _grid.items()}

SIZES = [2, 3, 4, 4, 6, 8, 12, n, m, n * m, 2 * n, n + 1, (n + 1) // 2, 4 * m, m - 1, (n + 1) * (m + 2)]


def values(x):
    return algebra.evaluate(x, POINTS)


def expression(rng, depth):
    """A random expression, and the values that it ought to have."""
    if depth == 0:
        leaf = rng.choice([i, j, k, h, i, j, k, h, n, m, s, rng.randint(-9, 9)])
        return leaf, values(leaf)
    (a, x), size = expression(rng, depth - 1), rng.choice(SIZES)
    kind = rng.choice(["add", "add", "sub", "scale", "div", "div", "mod", "mod", "digit", "join", "extreme"])
    if kind in ("scale", "div", "mod"):
        size = rng.choice([size, size, size, size, -3, 1])
        function = {"scale": operator.mul, "div": operator.floordiv, "mod": operator.mod}[kind]
        return function(a, size), function(x, values(size))
    if kind == "join":
        outer, scale = rng.choice(SIZES), rng.choice([1, 1, -2, n])
        joined = lambda a, size, outer, scale: a // size % outer * size * scale + a % size * scale  # noqa: E731
        return joined(a, size, outer, scale), joined(x, values(size), values(outer), values(scale))
    b, y = expression(rng, rng.randrange(depth))
    if kind == "digit":
        return a * size + b % size, x * values(size) + y % values(size)
    if kind == "extreme":
        ours, numpys = rng.choice([(algebra.minimum, np.minimum), (algebra.maximum, np.maximum)])
        return ours(a, b), numpys(x, y)
    function = rng.choice([operator.add, operator.add, operator.mul]) if kind == "add" else operator.sub
    return function(a, b), function(x, y)


def holds(condition):
    if isinstance(condition, bool):
        return condition
    return (values(condition.value) < values(condition.bound)) == condition.is_below


def check(seed):
    rng = random.Random(seed)
    (a, x), (b, y) = expression(rng, rng.randint(1, 4)), expression(rng, rng.randint(0, 2))
    assert np.all(values(a) == x), (seed, a)
    assert lower(a) <= np.min(x) and np.max(x) <= upper(a), (seed, a)
    assert np.all(x % (algebra.known_multiple(a) or 1) == 0), (seed, a)
    size = rng.choice(SIZES)
    for other, z in [(b, y), (size, values(size)), (int(np.max(x)) - 1, np.max(x) - 1)]:
        assert not algebra.at_most(a, other) or np.all(x <= z), (seed, a, other)
        assert np.all(holds(less(a, other)) == (x < z)), (seed, a, other)
        assert np.all(holds(at_least(a, other)) == (x >= z)), (seed, a, other)
    quotient = algebra.exact_div(a, size)
    assert quotient is None or np.all(values(quotient * size) == x), (seed, a, size)
    point = rng.randrange(len(POINTS["i"]))
    given = {each: int(POINTS[each.name][point]) for each in (n, m, s, i, j, k, h)}
    assert algebra.substitute(a, given) == np.broadcast_to(x, POINTS["i"].shape)[point], (seed, a)


def test_expressions_are_exact_and_their_ranges_sound():
    for seed in range(1200):
        check(seed)


@pytest.mark.long
def test_many_more_expressions():
    for seed in range(1200, 5000):
        check(seed)


def test_equal_expressions_are_identical():
    assert (i + j) * (n + 1) is n * j + i + j + i * n
    assert i + 3 - i == 3
    assert pickle.loads(pickle.dumps(h // n + i % 5)) is h // n + i % 5


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        (k, n - 1),
        (h // m, n - 1),
        (h % m + k * m, n * m - 1),
        (n, n * m),
        (m + 1, m * m),
        ((n + 1) // 2, n),
        (m // 2 * 2, m),
        (m, (m + 3) // 4 * 4),
        (algebra.minimum(m, 512), m),
        (Var("o", (m + 1) // 2) * 2, m - 1),
    ],
)
def test_orders_that_can_be_proved(smaller, larger):
    assert algebra.at_most(smaller, larger)
