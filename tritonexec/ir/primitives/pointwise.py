"""Elementwise primitives. Their operands have one shape and one dtype; the builder sees to that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tritonexec.ir.graph import Op
from tritonexec.ir.primitives.checks import require, require_arithmetic
from tritonexec.ir.primitives.philox import philox
from tritonexec.ir.types import TensorType, compute_dtype, dtype_name


@dataclass(frozen=True)
class Function:
    """A scalar function, with its Triton spelling for each kind of operand that it takes.

    Half types reach `on_float` as float32. Names that start with `tx_` are in `codegen.helpers`.
    """

    reference: Callable[..., torch.Tensor]
    on_float: str | None = None
    on_int: str | None = None
    on_bool: str | None = None
    gives_bool: bool = False
    cost: int = 1  # Roughly, instructions. Fusion does not recompute costly values.

    @property
    def arity(self) -> int:
        spelling = self.on_float or self.on_int or self.on_bool or ""
        return sum(f"{{{position}}}" in spelling for position in range(3))

    def spelling(self, dtype: torch.dtype) -> str | None:
        return (
            self.on_bool if dtype == torch.bool else self.on_float if dtype.is_floating_point else self.on_int
        )


def _operator(reference: Callable[..., torch.Tensor], symbol: str, on_bool: str | None = None) -> Function:
    spelling = f"{{0}} {symbol} {{1}}"
    return Function(reference, spelling, spelling, on_bool and f"{{0}} {on_bool} {{1}}")


def _comparison(reference: Callable[..., torch.Tensor], symbol: str) -> Function:
    spelling = f"{{0}} {symbol} {{1}}"
    return Function(reference, spelling, spelling, f"{{0}}.to(tl.int8) {symbol} {{1}}.to(tl.int8)", True)


def _bitwise(reference: Callable[..., torch.Tensor], spelling: str) -> Function:
    return Function(reference, on_int=spelling, on_bool=spelling)


def _extreme(reference: Callable[..., torch.Tensor], name: str, on_bool: str) -> Function:
    call = f"tl.{name}({{0}}, {{1}}"
    return Function(reference, call + ", tl.PropagateNan.ALL)", call + ")", f"{{0}} {on_bool} {{1}}")


def _libdevice(reference: Callable[..., torch.Tensor], name: str, arity: int = 1) -> Function:
    return Function(reference, f"libdevice.{name}({', '.join(['{0}', '{1}'][:arity])})", cost=10)


def _truncating_div(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


FUNCTIONS: dict[str, Function] = {
    "add": _operator(torch.add, "+", on_bool="|"),
    "sub": _operator(torch.sub, "-"),
    "mul": _operator(torch.mul, "*", on_bool="&"),
    "div": Function(_truncating_div, "tx_divide({0}, {1})", "tx_hide_ramp({0}) // {1}", cost=4),
    "fmod": Function(torch.fmod, "libdevice.fmod({0}, {1})", "tx_hide_ramp({0}) % {1}", cost=10),
    "pow": Function(torch.pow, "libdevice.pow({0}, {1})", "tx_integer_power({0}, {1})", cost=20),
    "gcd": Function(torch.gcd, on_int="tx_gcd({0}, {1})", cost=100),
    "philox": Function(philox, on_int="tx_philox({0}, {1}, {2})", cost=60),
    "neg": Function(torch.neg, "{0} * -1.0", "-{0}"),  # Triton's unary minus loses the sign of zero.
    "abs": Function(torch.abs, "tl.abs({0})", "tl.abs({0})"),
    "maximum": _extreme(torch.maximum, "maximum", on_bool="|"),
    "minimum": _extreme(torch.minimum, "minimum", on_bool="&"),
    "eq": _comparison(torch.eq, "=="),
    "ne": _comparison(torch.ne, "!="),
    "lt": _comparison(torch.lt, "<"),
    "le": _comparison(torch.le, "<="),
    "gt": _comparison(torch.gt, ">"),
    "ge": _comparison(torch.ge, ">="),
    "bitwise_and": _bitwise(torch.bitwise_and, "{0} & {1}"),
    "bitwise_or": _bitwise(torch.bitwise_or, "{0} | {1}"),
    "bitwise_xor": _bitwise(torch.bitwise_xor, "{0} ^ {1}"),
    "bitwise_not": Function(torch.bitwise_not, on_int="~{0}", on_bool="{0} == 0"),
    "bitwise_left_shift": Function(torch.bitwise_left_shift, on_int="tx_shift_left({0}, {1})"),
    "bitwise_right_shift": Function(torch.bitwise_right_shift, on_int="tx_shift_right({0}, {1})"),
    "where": Function(torch.where, *["tl.where({0}, {1}, {2})"] * 3),  # type: ignore[arg-type]
    "floor": Function(torch.floor, "tl.floor({0})"),
    "ceil": Function(torch.ceil, "tl.ceil({0})"),
    "trunc": Function(torch.trunc, "libdevice.trunc({0})"),
    "round": Function(torch.round, "libdevice.rint({0})"),
    "copysign": Function(torch.copysign, "libdevice.copysign({0}, {1})"),
    "sqrt": _libdevice(torch.sqrt, "sqrt_rn"),  # Plain `sqrt` is approximate.
    "rsqrt": _libdevice(torch.rsqrt, "rsqrt"),
    "exp": _libdevice(torch.exp, "exp"),
    "exp2": _libdevice(torch.exp2, "exp2"),
    "expm1": _libdevice(torch.expm1, "expm1"),
    "log": _libdevice(torch.log, "log"),
    "log2": _libdevice(torch.log2, "log2"),
    "log10": _libdevice(torch.log10, "log10"),
    "log1p": _libdevice(torch.log1p, "log1p"),
    "sin": _libdevice(torch.sin, "sin"),
    "cos": _libdevice(torch.cos, "cos"),
    "tan": _libdevice(torch.tan, "tan"),
    "asin": _libdevice(torch.asin, "asin"),
    "acos": _libdevice(torch.acos, "acos"),
    "atan": _libdevice(torch.atan, "atan"),
    "sinh": _libdevice(torch.sinh, "sinh"),
    "cosh": _libdevice(torch.cosh, "cosh"),
    "tanh": _libdevice(torch.tanh, "tanh"),
    "asinh": _libdevice(torch.asinh, "asinh"),
    "acosh": _libdevice(torch.acosh, "acosh"),
    "atanh": _libdevice(torch.atanh, "atanh"),
    "erf": _libdevice(torch.erf, "erf"),
    "erfc": _libdevice(torch.erfc, "erfc"),
    "erfinv": _libdevice(torch.erfinv, "erfinv"),
    "erfcx": _libdevice(torch.special.erfcx, "erfcx"),
    "ndtri": _libdevice(torch.special.ndtri, "normcdfinv"),
    # At infinity libdevice gives infinity, and torch NaN.
    "i0": Function(torch.special.i0, "libdevice.cyl_bessel_i0({0}) + ({0} - {0})", cost=10),
    "i1": Function(torch.special.i1, "libdevice.cyl_bessel_i1({0}) - ({0} - {0})", cost=10),
    "lgamma": _libdevice(torch.lgamma, "lgamma"),
    "atan2": _libdevice(torch.atan2, "atan2", arity=2),
    "hypot": _libdevice(torch.hypot, "hypot", arity=2),
}


@dataclass(frozen=True)
class Pointwise(Op):
    """One of `FUNCTIONS`. The first operand of `where` is boolean."""

    function: str

    def infer(self, *operands: TensorType) -> TensorType:
        require(self.function in FUNCTIONS, f"there is no pointwise function {self.function!r}")
        function = FUNCTIONS[self.function]
        require(len(operands) == function.arity, f"{self.function} takes {function.arity} operands")
        last = operands[-1]
        wanted = [last] * len(operands)
        if self.function == "where":
            wanted[0] = TensorType(last.shape, torch.bool)
        else:
            require_arithmetic(last)
        if list(operands) != wanted:
            require(False, f"{self.function} cannot combine {' and '.join(map(str, operands))}")
        require(function.spelling(last.dtype), f"{self.function} is not defined on {dtype_name(last.dtype)}")
        return TensorType(last.shape, torch.bool) if function.gives_bool else last

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        function = FUNCTIONS[self.function]
        result = function.reference(*(x.to(compute_dtype(x.dtype)) for x in operands))
        return result if function.gives_bool else result.to(operands[-1].dtype)


@dataclass(frozen=True)
class Cast(Op):
    dtype: torch.dtype

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        return TensorType(x.shape, self.dtype)

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        (x,) = operands
        if self.dtype == torch.float8_e4m3fn:  # It saturates, where torch 2.11 gives NaN.
            x = x.float().clamp(-448, 448)
        return x.to(self.dtype)


def is_widening(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether a cast keeps every value, and so can be undone."""
    if source == target or source == torch.bool:
        return True
    if source.is_floating_point:
        return target.is_floating_point and target.itemsize > source.itemsize
    return target.itemsize > source.itemsize and (target.is_signed or not source.is_signed)
