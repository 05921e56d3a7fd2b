"""Arithmetic, logic, activations and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from tritonexec.builder import OPS, Value
from tritonexec.builder.operands import widened
from tritonexec.builder.promotion import apply
from tritonexec.errors import UnsupportedError
from tritonexec.frontends.onnx.lowering import OperatorCall, choice, compatible, lower_all, lowers
from tritonexec.frontends.onnx.narrow import cast, element_type
from tritonexec.frontends.onnx.open_sizes import broadcast_shape
from tritonexec.frontends.onnx.tensors import dtype_of
from tritonexec.ir import primitives
from tritonexec.ir.graph import Constant
from tritonexec.ir.primitives import Full
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import compute_dtype

_LIKE_TORCH = (
    *("Abs", "Neg", "Reciprocal", "Floor", "Ceil", "Round", "Sqrt", "Erf", "IsNaN"),
    *("Exp", "Expm1", "Log1p", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
    *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish"),
)
_FUNCTIONS = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",  # The primitive, which on integers rounds towards zero as ONNX does.
    "Max": "maximum",
    "Min": "minimum",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "And": "bitwise_and",
    "Or": "bitwise_or",
    "Xor": "bitwise_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: OPS[name](x)


def _chain(function: str) -> Callable[..., Value]:
    return lambda *operands: functools.reduce(functools.partial(apply, function), compatible(*operands))


def _rounded_once(formula: Callable[..., Value]) -> Callable[..., Value]:
    """Computes half types in float32."""

    @functools.wraps(formula)
    def lowering(*operands: Value, **attributes: float) -> Value:
        return formula(*map(widened, compatible(*operands)), **attributes).to(operands[0].dtype)

    return lowering


lower_all({op: _unary(op.lower()) for op in _LIKE_TORCH})
lower_all({op: _chain(function) for op, function in _FUNCTIONS.items()})
lower_all(
    {
        "Sign": lambda x: x.where(x.isnan(), x.sign()),
        "Not": _unary("bitwise_not"),
        "BitwiseNot": _unary("bitwise_not"),
        "Where": lambda condition, a, b: OPS["where"](*compatible(condition, a, b)),
        "Gelu": lambda x, *, approximate="none": x.gelu(approximate),
        "Elu": lambda x, *, alpha=1.0: x.elu(alpha),
        "Celu": lambda x, *, alpha=1.0: x.celu(alpha),
        "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: x.elu(alpha, gamma),
        "LeakyRelu": lambda x, *, alpha=0.01: x.leaky_relu(alpha),
        "ThresholdedRelu": lambda x, *, alpha=1.0: x.where(x > alpha, 0),
        "Cast": lambda x, *, to, saturate=1, round_mode="up": cast(x, dtype_of(to), saturate),
        "CastLike": lambda x, like, *, saturate=1, round_mode="up": cast(x, element_type(like), saturate),
    }
)
_FORMULAS: dict[str, Callable[..., Value]] = {
    "Sum": lambda first, *rest: sum(rest, first),
    "Mean": lambda first, *rest: sum(rest, first) / (1 + len(rest)),
    "PRelu": lambda x, slope: (x * slope).where(x < 0, x),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1),
    "Swish": lambda x, *, alpha=1.0: x.silu() if alpha == 1 else x * (x * alpha).sigmoid(),
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: (x + bias).where(x < -lambd, (x - bias).where(x > lambd, 0)),
}
lower_all({op: _rounded_once(formula) for op, formula in _FORMULAS.items()})


@lowers("Pow")
def power(call: OperatorCall, x: Value, exponent: Value) -> Value:
    shape = broadcast_shape(x.shape, exponent.shape)
    if not x.dtype.is_floating_point:
        wide = torch.float64 if exponent.dtype.is_floating_point else torch.int64
        return apply("pow", x.to(wide), exponent.to(wide)).to(x.dtype)
    source = exponent.node.op
    is_number = isinstance(source, Full | Constant) and exponent.numel() == 1
    if is_number and (number := call.elements(exponent)[0]) in (1, 2, 3):
        return x.pow(number).expand(shape)
    wide = torch.float64 if exponent.dtype == torch.float64 else compute_dtype(x.dtype)
    return apply("pow", x.to(wide), exponent.to(wide)).to(x.dtype)


@lowers("Mod")
def modulo(a: Value, b: Value, *, fmod: int = 0) -> Value:
    compatible(a, b)
    if fmod:
        return a.fmod(b)
    rest = a.remainder(b)
    return rest.copysign(b) if a.dtype.is_floating_point else rest  # A zero too has the divisor's sign.


@lowers("BitShift")
def shift(x: Value, amount: Value, *, direction: str) -> Value:
    side = choice("direction", direction, ("LEFT", "RIGHT")).lower()
    return apply(f"bitwise_{side}_shift", *compatible(x, amount))


@lowers("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    bounds = [each.reshape(()) if isinstance(each, Value) else each for each in (min, max)]
    return x if min is None and max is None else x.clamp(*bounds)


@lowers("IsInf")
def is_infinite(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    if detect_negative == detect_positive:
        return x.isinf() if detect_positive else x.full_like(False, torch.bool)
    return x == (math.inf if detect_positive else -math.inf)


@lowers("BitCast")
def bitcast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    require(dtype.itemsize == x.dtype.itemsize, f"{x.node.type} does not have the width of {dtype}")
    if dtype.is_floating_point or x.dtype.is_floating_point:
        return x if dtype == x.dtype else x.builder.emit(primitives.Bitcast(dtype), x)
    return x.to(dtype)  # Between integers of one width, a cast keeps the bits.


@lowers("Dropout")
def dropout(
    call: OperatorCall, x: Value, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode and ratio:
        raise UnsupportedError("dropout in training mode is not supported: export the model for inference")
    return x, x.full_like(True, torch.bool if call.opset >= 10 else x.dtype)
