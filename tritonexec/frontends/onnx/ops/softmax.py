"""Softmax, LogSoftmax and Hardmax, with a logarithm that keeps the digits of a probability close to 1."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from tritonexec.builder import Value
from tritonexec.builder.operands import floating
from tritonexec.frontends.onnx.lowering import OperatorCall, along, axis_of, lower_all, lowers
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Cast, Pointwise, Reduce
from tritonexec.ir.primitives.views import under_reshapes
from tritonexec.ir.types import compute_dtype


def _log_of_total(powers: Value, axes: Sequence[int]) -> Value:
    """`log(sum(powers))`. A term of exactly 1 is set aside, so that tiny ones are not lost beside it."""
    is_one = powers == 1
    ones = is_one.to(powers.dtype).sum(axes, True)
    rest = powers.masked_fill(is_one, 0).sum(axes, True)
    return (rest + (ones - 1)).log1p().where(ones > 0, rest.log())


def _log_softmax(x: Value, axis: int) -> Value:
    shifted = floating(x) - floating(x).amax(axis, True)
    return (shifted - _log_of_total(shifted.exp(), [axis])).to(x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    return (x.argmax(axis, True) == along(x.builder.arange(x.shape[axis]), axis, x.ndim)).to(x.dtype)


def _over_rows(formula: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lowering(call: OperatorCall, x: Value, *, axis: int | None = None) -> Value:
        if call.opset >= 13:
            return formula(x, axis_of(-1 if axis is None else axis, x.ndim))
        # Before opset 13, a row is all axes from this one.
        axis = axis_of(1 if axis is None else axis, x.ndim)
        return formula(x.flatten(axis), axis).reshape(x.shape)

    return lowering


lower_all(
    {
        "Softmax": _over_rows(lambda x, axis: x.softmax(axis)),
        "LogSoftmax": _over_rows(_log_softmax),
        "Hardmax": _over_rows(_hardmax),
    }
)


@lowers("Log")
def log(x: Value) -> Value:
    """The logarithm of a sum of exponentials is a log-softmax spelled out, and is made as precise."""
    # A sum of a half type is taken in float32, so it stands between two casts.
    total = under_reshapes(_before_cast(under_reshapes(x.node), compute_dtype(x.dtype)))
    if isinstance(total.op, Reduce) and total.op.kind == "sum":
        (terms,) = total.inputs
        powers = _before_cast(terms, x.dtype)
        if powers.op == Pointwise("exp") and powers.type.dtype == x.dtype:
            return _log_of_total(Value(x.builder, terms), total.op.axes).to(x.dtype).reshape(x.shape)
    return x.log()


def _before_cast(node: Node, source: torch.dtype) -> Node:
    return node.inputs[0] if isinstance(node.op, Cast) and node.inputs[0].type.dtype == source else node
