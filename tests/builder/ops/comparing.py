"""Runs functions on a builder's values and on eager torch, many to a graph, and compares the results."""

import math
from dataclasses import dataclass
from typing import Any

import pytest
import torch

import tritonexec as tx
from tritonexec.ir.primitives.reference import evaluate
from tritonexec.ir.types import FLOATS, INTEGERS

DTYPES = (torch.bool, *INTEGERS, *FLOATS)

# The reference evaluator runs no kernel, so a failure in both is the builder's, and in one the compiler's.
both_engines = pytest.mark.parametrize("compiled", [False, True], ids=["reference", "compiled"])


def special_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if dtype.is_floating_point:
        ordinary = [0.1, -0.3, 0.5, -0.5, 0.9, 1, -1, 1.5, -2.5, 2, 3, -7, 7, 25, -30, 300, 1e-3]
        return torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, *ordinary], dtype=dtype)
    limits = torch.iinfo(dtype)
    negative = [-1, -2, -7, limits.min] if dtype.is_signed else []
    return torch.tensor([0, 1, 2, 3, 7, 100, limits.max, *negative], dtype=dtype)


def counting(*shape, dtype=torch.float32):
    return torch.arange(1, math.prod(shape) + 1).reshape(shape).to(dtype)


@dataclass(frozen=True)
class Case:
    """`ours(g, *values)` must agree with `expected`, which eager torch computed from `inputs`."""

    name: str
    ours: Any
    inputs: tuple
    expected: Any
    exact: bool = False
    signed_zeros: bool = False


def run(graph, inputs, device, compiled=True):
    if not compiled:
        return evaluate(graph, inputs)
    results = tx.compile(graph, device=device)(*(each.to(device) for each in inputs))
    return [each.cpu() for each in as_list(results)]


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def graph_of(cases):
    """One graph for all the cases, its inputs, and how many of its outputs are each case's."""
    g, inputs = tx.GraphBuilder(), {id(x): x for case in cases for x in case.inputs}
    values = {key: g.input(f"x{i}", x.shape, x.dtype) for i, (key, x) in enumerate(inputs.items())}
    outputs = [as_list(case.ours(g, *(values[id(x)] for x in case.inputs))) for case in cases]
    graph = g.build(*(value for each in outputs for value in each))
    return graph, list(inputs.values()), list(map(len, outputs))


def check(cases, device, compiled, per_graph=16):
    assert cases
    problems = []
    for start in range(0, len(cases), per_graph):
        batch = cases[start : start + per_graph]
        graph, inputs, counts = graph_of(batch)
        results = iter(run(graph, inputs, device, compiled))
        for case, count in zip(batch, counts):
            actual = [next(results) for _ in range(count)]
            problems += [f"{case.name}: {problem}" for problem in differences(actual, case)]
    assert not problems, "\n".join(problems)


def differences(results, case):
    if len(results) != len(as_list(case.expected)):
        yield f"{len(results)} results in place of {len(as_list(case.expected))}"
    for actual, expected in zip(results, as_list(case.expected)):
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            yield f"{actual.dtype}{list(actual.shape)} in place of {expected.dtype}{list(expected.shape)}"
            continue
        wrong = actual != expected
        if expected.is_floating_point():
            rtol, atol = (0, 0) if case.exact else _TOLERANCES[expected.dtype]
            wrong = ~torch.isclose(actual.double(), expected.double(), rtol, atol, equal_nan=True)
            if case.signed_zeros:
                wrong |= (expected == 0) & (actual.signbit() != expected.signbit())
        if wrong.any():
            operands = [x.expand_as(wrong)[wrong][:4].tolist() for x in case.inputs if x.shape == wrong.shape]
            yield f"{actual[wrong][:4].tolist()} in place of {expected[wrong][:4].tolist()} at {operands}"


# Those of `torch.testing.assert_close`.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
