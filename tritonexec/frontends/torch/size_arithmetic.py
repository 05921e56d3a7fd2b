"""Python's arithmetic on dynamic sizes, where torch's symbolic numbers would silently give another value."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from tritonexec.frontends.torch import patches
from tritonexec.frontends.torch.blind_spots import TORCH_FOLDER

Method = Callable[..., Any]

_TRACING_PACKAGES = {"torch", "tritonexec", "sympy", *sys.stdlib_module_names}


@contextlib.contextmanager
def python_arithmetic() -> Iterator[None]:
    """Surrounds a call of the source. Torch's own code keeps its arithmetic."""

    def for_the_source(ours: Method) -> Method:
        def either(torchs: Method, caller: FrameType, *operands: Any) -> Any:
            is_torch = caller.f_code.co_filename.startswith(TORCH_FOLDER)
            return torchs(*operands) if is_torch else ours(torchs, *operands)

        return either

    methods: dict[str, Method] = {
        "__floordiv__": _floor_divide,
        "__rfloordiv__": _floor_divide_into,
        "__mod__": lambda torchs, a, b: _remainder(a, b) if _has_float(a, b) else torchs(a, b),
        "__rmod__": lambda torchs, b, a: _remainder(a, b) if _has_float(a, b) else torchs(b, a),
        **{f"__{side}{name}__": _in_order for name in ("add", "sub", "mul") for side in ("", "r")},
    }
    by_class: dict[type, dict[str, Method]] = {
        torch.SymInt: {**methods, "__round__": _round},
        torch.SymFloat: {**methods, "is_integer": lambda _, x: x % 1 == 0},
    }
    with contextlib.ExitStack() as stack:
        for cls, own in by_class.items():
            for name, ours in own.items():
                stack.enter_context(patches.intercept(cls, name, for_the_source(ours)))
        for cls in (torch.SymInt, torch.SymFloat, torch.SymBool):
            stack.enter_context(patches.intercept_class(cls, _is_source, lambda x: x.node.pytype))
        yield


def _is_source(caller: FrameType) -> bool:
    """Not torch, nor what works on its behalf. `abc` only passes on its caller's `isinstance`."""
    while caller.f_back and caller.f_globals.get("__name__") == "abc":
        caller = caller.f_back
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return package not in _TRACING_PACKAGES


def _round(_: Method, n: Any, digits: int | None = None) -> Any:
    """Torch ignores `digits`. A tie goes to the even multiple."""
    if digits is None or digits >= 0:
        return n
    unit = 10**-digits
    return (n + unit // 2 - 1 + n // unit % 2) // unit * unit


def _floor_divide(torchs: Method, a: Any, b: Any) -> Any:
    if _rounds_quotients(b):
        return float(a) // float(b)
    # Torch would merge `n // 2 // -3` into `n // -6`.
    is_negative = isinstance(b, int | torch.SymInt) and guard_or_false(b < 0)
    return torchs(-a, -b) if is_negative else torchs(a, b)


def _floor_divide_into(torchs: Method, b: Any, a: Any) -> Any:
    return a // float(b) if _rounds_quotients(b) else torchs(b, a)


def _remainder(a: Any, b: Any) -> Any:
    """Of floats, which torch would take to be a whole number."""
    if torch.is_tensor(a) or torch.is_tensor(b):
        return NotImplemented
    return float(a) % float(b) if _rounds_quotients(b) else a - a // b * b


def _has_float(*numbers: Any) -> bool:
    return any(isinstance(each, float | torch.SymFloat) for each in numbers)


def _rounds_quotients(divisor: Any) -> bool:
    """Torch floors a rounded quotient, so its `n // 0.1` is 10 at 1, where Python has 9. That fixes `n`."""
    is_short = isinstance(divisor, float) and (divisor * 2**16).is_integer()
    return isinstance(divisor, float | torch.SymFloat) and not is_short


def _in_order(torchs: Method, a: Any, b: Any) -> Any:
    """Sympy would regroup `n * 0.1 * 3`, which then rounds otherwise. It does not look into a quotient."""
    a, b = (
        x / 1.0 if isinstance(x, torch.SymFloat) and (x.node.expr.is_Add or x.node.expr.is_Mul) else x
        for x in (a, b)
    )
    return torchs(a, b)
