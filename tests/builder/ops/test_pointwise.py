"""Every pointwise op in the registry against the torch function of its name. A new op needs no new test."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx
from tests.builder.ops.comparing import DTYPES, Case, both_engines, check, graph_of, special_values
from tritonexec.builder import OPS
from tritonexec.ir.primitives import FUNCTIONS
from tritonexec.ir.types import HALVES, INTEGERS, dtype_name

MODULES = ("arithmetic", "logic", "transcendental", "activations")
POINTWISE = [
    name
    for name, function in OPS.items()
    if function.__module__.rpartition(".")[2] in MODULES and function.__name__.rstrip("_") == name
]

# Keywords to try, where the defaults leave something out. An op with no entry is called with none.
VARIANTS = {
    "add": [{}, {"alpha": 3}],
    "sub": [{}, {"alpha": -0.3}],
    "rsub": [{}, {"alpha": 2}],
    "div": [{}, {"rounding_mode": "trunc"}, {"rounding_mode": "floor"}],
    "round": [{}, {"decimals": 1}, {"decimals": -1}],
    "addcmul": [{}, {"value": 3}],
    "addcdiv": [{}, {"value": 0.3}],
    "to": [{"dtype": torch.float64}],
    "clamp": [
        {"min": 1},
        {"max": 2.5},
        {"min": -1, "max": 2},
        {"min": 3, "max": 1},
        {"min": torch.nan, "max": 2},
    ],
    "isclose": [{}, {"rtol": 0.5, "atol": 0.25, "equal_nan": True}],
    "nan_to_num": [{}, {"nan": 1.0, "posinf": 2.0, "neginf": -3.0}],
    "logit": [{}, {"eps": 0.25}],
    "hardtanh": [{}, {"min_val": 1, "max_val": 5}],
    "threshold": [{"threshold": 1, "value": 9}],
    "leaky_relu": [{}, {"negative_slope": 0.3}],
    "elu": [{}, {"alpha": 0.3}],
    "celu": [{}, {"alpha": 0.3}],
    "gelu": [{}, {"approximate": "tanh"}],
    "softplus": [{}, {"beta": 2.0, "threshold": 3.0}],
    "hardshrink": [{}, {"lambd": 0.1}],
    "softshrink": [{}, {"lambd": 1.5}],
}
OPERAND_KINDS = {
    **dict.fromkeys(["div", "floor_divide", "remainder", "fmod"], "division"),
    **dict.fromkeys(["byte", "char", "short", "int", "long"], "integer cast"),
    **dict.fromkeys(["gcd", "lcm"], "magnitude"),
}
SIGNED_ZEROS = {"neg", "abs", "mul", "div", "floor", "ceil", "trunc", "round", "copysign", "sqrt", "where"}
EXACT = {*SIGNED_ZEROS - {"sqrt"}, "nextafter", "fmod", "frac", "maximum", "minimum", "nan_to_num"}


def torch_function(name):
    return next(
        getattr(home, name) for home in (F, torch, torch.special, torch.Tensor) if callable_in(home, name)
    )


def callable_in(home, name):
    return callable(getattr(home, name, None))


def operand_count(name):
    parameters = inspect.signature(OPS[name]).parameters.values()
    return sum(each.annotation in ("Value", "Operand") and each.default is each.empty for each in parameters)


@functools.cache
def combinations(dtype, count):
    values = special_values(dtype)
    if count < 3:
        return tuple(each.flatten() for each in torch.meshgrid([values] * count, indexing="ij"))
    return (*combinations(dtype, 2), values[torch.arange(len(values) ** 2) * 3 // 2 % len(values)])


@functools.cache
def operands(kind, dtype, count):
    """Special values in all pairs, less those on which torch itself has no defined result."""
    x, *others = combinations(dtype, count)
    if kind == "division" and not dtype.is_floating_point:
        return x, torch.where((others[0] == 0) | (others[0].long() == -1), 5, others[0]).to(dtype)
    if kind == "magnitude" and dtype in INTEGERS:
        return tuple(each.clamp(min=-100 * dtype.is_signed, max=100) for each in (x, *others))
    if kind == "integer cast" and dtype.is_floating_point:
        return (x.nan_to_num(0, 0, 0).abs().clamp(max=100),)
    return x, *others


def arguments(name, dtype):
    x, *others = operands(OPERAND_KINDS.get(name, "any"), dtype, operand_count(name))
    match name:
        case "where":
            return x > 0, *others
        case "masked_fill":
            return x, others[0] > 0, x[-1]
        case "prelu":
            return x, x[-1:]
        case "glu":
            return (torch.cat(combinations(dtype, 2)),)
    return x, *others


def eager(name, inputs, keywords):
    """What torch gives, or None where it does not define the op."""
    function = torch_function(name)
    try:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # Its gelu of infinity is NaN.
            expected = function(*inputs, **keywords)
    except (RuntimeError, TypeError, NotImplementedError):
        return None
    if name in ROUNDS_MIDWAY and expected.dtype in HALVES:
        return function(*(x.float() for x in inputs), **keywords).to(expected.dtype)
    return expected


# On half types, torch's CPU kernels for these round between steps. The rule here is to round once.
ROUNDS_MIDWAY = {"sub", "ldexp", "ndtr"}


def cases_for(dtype, shaped=lambda x: x):
    cases, shaped = [], functools.cache(shaped)
    for name in POINTWISE:
        inputs = tuple(
            shaped(x) if x.ndim and name not in ("prelu", "glu") else x for x in arguments(name, dtype)
        )
        for keywords in VARIANTS.get(name, [{}]):
            if (expected := eager(name, inputs, keywords)) is not None:
                ours = functools.partial(call, name, keywords)
                cases.append(
                    Case(
                        f"{name}{keywords}",
                        ours,
                        inputs,
                        expected,
                        exact=name in EXACT and not keywords,
                        signed_zeros=name in SIGNED_ZEROS,
                    )
                )
    return cases


def call(name, keywords, g, *values):
    return OPS[name](*values, **keywords)


def test_every_op_and_primitive_function_is_covered():
    covered = {
        case.name.partition("{")[0] for dtype in (torch.int32, torch.float32) for case in cases_for(dtype)
    }
    assert covered == set(POINTWISE) >= set(FUNCTIONS) - {"philox"}  # Tested with the random ops.


@both_engines
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(each, marks=[pytest.mark.core] * (each == torch.bfloat16)) for each in DTYPES],
    ids=dtype_name,
)
def test_special_values(dtype, device, compiled):
    check(cases_for(dtype), device, compiled)


@both_engines
@pytest.mark.parametrize("shaped", [lambda x: x[-1], lambda x: x[:0].reshape(2, 0)], ids=["rank 0", "empty"])
def test_edge_shapes(shaped, device, compiled):
    check(cases_for(torch.float32, shaped), device, compiled)


@both_engines
def test_frexp_of_extremes(device, compiled):
    limits = {dtype: torch.finfo(dtype) for dtype in DTYPES if dtype.is_floating_point}
    inputs = [
        torch.tensor([f.max, f.tiny, -f.tiny * 0.75, f.tiny * f.eps], dtype=d) for d, f in limits.items()
    ]
    cases = [Case(str(x.dtype), lambda _, x: x.frexp(), (x,), x.frexp(), exact=True) for x in inputs]
    check(cases, device, compiled)


@both_engines
def test_casts(device, compiled):
    cases = []
    for source, target in itertools.product(DTYPES, DTYPES):
        to_integer = not target.is_floating_point and target != torch.bool
        (x,) = operands("integer cast" if to_integer else "any", source, 1)
        ours = functools.partial(call, "to", {"dtype": target})
        cases.append(Case(f"{source} to {target}", ours, (x,), x.to(target), exact=True, signed_zeros=True))
    check(cases, device, compiled, per_graph=30)


@both_engines
@pytest.mark.parametrize("dtype", [torch.int32, torch.float16, torch.float32], ids=dtype_name)
def test_numbers_as_operands(dtype, device, compiled):
    formulas = [f"x ** {power}" for power in (0, 1, 2, 3, 0.5, -0.5, -1.0, -2.0, 1.5, 5)]
    formulas += ["2 ** x", "x * 0.1", "x * 1e5", "x / 1e5", "x / 3", "4 / x", "2 - x", "x + True", "x + 1.5"]
    formulas += ["x // -2", "x // 0.3", "x % -2", "x % 0.3", "x == 0.1", "x < 2.5", "x.where(x > 0, -0.0)"]
    x = special_values(dtype)
    cases = []
    for each in formulas:
        # On a CPU, torch's half types alone take no square root for a power of 0.5, and differ at -inf.
        wide = dtype in HALVES and each.endswith("0.5")
        expected = eval(each, {"x": x.float()}).to(dtype) if wide else eval(each, {"x": x})
        cases.append(Case(each, eval(f"lambda g, x: {each}"), (x,), expected, exact="**" not in each))
    check(cases, device, compiled)


@pytest.mark.long
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_every_op_compiles_for_a_gpu(dtype):
    cases = cases_for(dtype)
    for start in range(0, len(cases), 32):
        graph, _, _ = graph_of(cases[start : start + 32])
        launches = tx.build(graph, target="sm_90").plan.launches
        assert launches and all(".entry" in launch.ptx for launch in launches)
