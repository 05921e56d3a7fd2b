"""Reductions, running totals and orderings."""

from __future__ import annotations

from collections.abc import Callable

import torch

from tritonexec.builder import Value
from tritonexec.builder.operands import widened
from tritonexec.builder.reductions import logcumsumexp
from tritonexec.frontends.onnx.lowering import axes_of, axis_of, lower_all, lowers
from tritonexec.frontends.onnx.open_sizes import require_within
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.indices import product


def _real(x: Value) -> Value:
    return x if x.dtype.is_floating_point else x.to(torch.float64)


def _mean(x: Value, axes: list[int]) -> Value:
    if x.dtype.is_floating_point:
        return x.mean(axes, True)
    return x.sum(axes, True).div(product([x.shape[axis] for axis in axes]), rounding_mode="trunc")


_REDUCTIONS: dict[str, Callable[[Value, list[int]], Value]] = {
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceProd": lambda x, axes: x.prod(axes, True),
    "ReduceMax": lambda x, axes: x.amax(axes, True),
    "ReduceMin": lambda x, axes: x.amin(axes, True),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: _real((x * x).sum(axes, True)).sqrt(),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
    "ReduceLogSum": lambda x, axes: _real(x.sum(axes, True)).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes, True),
}


def _reduction(formula: Callable[[Value, list[int]], Value]) -> Callable[..., Value]:
    def lowering(
        x: Value, axes: list[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        axes = axes_of(axes or range(0 if noop_with_empty_axes else x.ndim), x.ndim)
        kept = tuple(
            1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdims or axis not in axes
        )
        # Over no axes, the steps before and after the reduction still apply.
        result = formula(widened(x), axes) if axes else formula(widened(x).unsqueeze(0), [0])
        return result.to(x.dtype).reshape(kept)

    return lowering


def _position(kind: str) -> Callable[..., Value]:
    def lowering(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis = axis_of(axis, x.ndim)
        require_within(1, x.shape[axis], "its axis cannot be empty")
        found = getattr(x.flip(axis) if select_last_index else x, kind)(axis, bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return lowering


def _running(kind: str, identity: int) -> Callable[..., Value]:
    def lowering(x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        axis = axis_of(axis, x.ndim)
        row = (x.flip(axis) if reverse else x).movedim(axis, -1)
        if exclusive:
            row = row.pad((1, 0), value=identity).narrow(-1, 0, x.shape[axis])
        result = getattr(row, kind)(-1).to(x.dtype).movedim(-1, axis)
        return result.flip(axis) if reverse else result

    return lowering


lower_all({op: _reduction(formula) for op, formula in _REDUCTIONS.items()})
lower_all({"ArgMax": _position("argmax"), "ArgMin": _position("argmin")})
lower_all({"CumSum": _running("cumsum", 0), "CumProd": _running("cumprod", 1)})


@lowers("LogCumSumExp")
def running_log_sum(x: Value, *, axis: int = 0) -> Value:
    """The op's function body would unroll a step for each element."""
    return logcumsumexp(x, axis_of(axis, x.ndim))


@lowers("TopK")
def top_k(x: Value, k: Dim, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    size = x.shape[axis_of(axis, x.ndim)]
    require_within(k, size, f"cannot take {k} of {size} elements")
    return x.topk(k, axis, bool(largest))
