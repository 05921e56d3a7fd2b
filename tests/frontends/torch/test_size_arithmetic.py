"""Arithmetic on dynamic sizes gives Python's values, where torch's symbolic numbers or sympy would not."""

import math
import pickle

import pytest
import torch
from torch.export import Dim

import tritonexec as tx
from tests.frontends.torch.checks import check_calls

WHOLE = [
    lambda n: round(n, -1),
    lambda n: (n + 3) & -4,
    lambda n: n & 6 | 1,
    lambda n: n // 2 // -3,
    lambda n: n // (n * n - 50),
    lambda n: n % (n * n - 50),
]
FRACTIONAL = [lambda n: math.ceil(n * 0.1 * 3), lambda n: 2**70 * 1.0 / 2 ** (n * 3), lambda n: n * 0.5 % 1]


def check(function, device, dim, *sizes):
    ex = tx.compile(function, (torch.ones(8).double(),), dynamic_shapes=[{0: dim}], device=device)
    check_calls(ex, function, [(torch.ones(n).double(),) for n in sizes], device)
    return ex


def test_as_values(device):
    def function(x):
        return [x * each(x.shape[0]) for each in (*WHOLE, *FRACTIONAL)]

    check(function, device, Dim("n"), 7, 5, 10, 15, 25)


def test_as_sizes(device):
    def function(x):
        return [x.new_ones(each(x.shape[0]) + 60) for each in (*WHOLE[:5], lambda n: round(n / 4))]

    check(function, device, Dim.AUTO, 7, 5, 6, 10, 15)


def test_rounding_and_bits_need_no_further_case(device):
    def function(x):
        return [x.new_ones(each(x.shape[0]) + 2) * each(x.shape[0]) for each in WHOLE[:3]]

    saved = pickle.loads(pickle.dumps(check(function, device, Dim("n"))))
    check_calls(saved, function, [(torch.ones(n).double(),) for n in (3, 5, 15)], device)


@pytest.mark.parametrize("formula", [lambda n: n // 0.1, lambda n: 2 if (n / 2).is_integer() else 3])
def test_floats_that_torch_would_round_otherwise(device, formula):
    check(lambda x: x * formula(x.shape[0]), device, Dim.AUTO, 3, 4)
