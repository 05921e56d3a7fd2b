"""What is worked out before sizes have values must be what torch computes once they have."""

import itertools

import pytest
import torch

from tritonexec.builder import GraphBuilder
from tritonexec.frontends.torch.formulas import apply_to_values
from tritonexec.ir.graph import topological
from tritonexec.ir.primitives import Pointwise
from tritonexec.ir.primitives.partial import elements_of, evaluate_symbolically
from tritonexec.ir.primitives.reference import evaluate, walk_nodes
from tritonexec.ir.symbolic import algebra, scalars
from tritonexec.ir.symbolic.expr import Symbol
from tritonexec.ir.symbolic.guards import OPERATORS

N = Symbol("n", 1, 9)


@pytest.mark.parametrize(
    "function", ["add", "sub", "mul", "div", "fmod", "minimum", "maximum", *scalars.COMPARISONS]
)
def test_a_rule_that_answers_agrees_with_torch(function):
    pairs = itertools.product([N, N + 3, 2 * N, -N, N - 10], [N, N + 1, 2, -3])
    answers = {pair: scalars.apply(function, torch.int64, *pair) for pair in pairs}
    answers = {pair: answer for pair, answer in answers.items() if answer is not scalars.UNKNOWN}
    assert len(answers) >= 9
    for (pair, answer), n in itertools.product(answers.items(), range(1, 10)):
        operands = (torch.tensor(algebra.evaluate(each, {"n": n})) for each in pair)
        assert algebra.evaluate(answer, {"n": n}) == Pointwise(function).evaluate(*operands).item()


def test_a_narrow_integer_holds_only_what_fits():
    assert scalars.cast(N, torch.uint8) is N
    assert scalars.cast(N * 100, torch.uint8) is scalars.UNKNOWN


def test_arithmetic_on_a_shape_is_evaluated_without_its_sizes():
    g = GraphBuilder()
    shape = g.cat([g.full((1,), N, torch.int64), g.constant(torch.tensor([7, 4]))])
    halved, counted = (shape.to(torch.float32) / 2).floor().to(torch.int64).flip(0), g.arange(N) + 1
    values = dict(walk_nodes(topological([halved.node, counted.node]), evaluate_symbolically))
    assert elements_of(values[halved.node]) == [2, 3, N // 2]
    assert counted.node not in values


@pytest.mark.parametrize("head", OPERATORS)
def test_an_operator_means_the_same_on_numbers_and_on_values(head):
    binary = (-7, 2) if OPERATORS[head].is_infix or head in ("min", "max", "pow") else (6.25,)
    numbers = {"and": (True, False), "or": (True, False), "not": (True,)}.get(head, binary)
    g = GraphBuilder()
    result = apply_to_values(head, [g.constant(torch.tensor(each)) for each in numbers])
    assert evaluate(g.build(result), [])[0].item() == OPERATORS[head].on_numbers(*numbers)
