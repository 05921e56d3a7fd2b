"""Ops that only CUDA has. A program holds them if it was exported on a GPU and then decomposed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_x: Tensor, from_h: Tensor, cell: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    admit, forget, candidate, emit = (_biased(from_x, x_bias) + _biased(from_h, h_bias)).chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(
    from_x: Tensor, from_h: Tensor, hidden: Tensor, x_bias: Tensor | None = None, h_bias: Tensor | None = None
) -> tuple[Tensor]:
    x_reset, x_update, x_new = _biased(from_x, x_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(from_h, h_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return (new + (x_update + h_update).sigmoid() * (hidden - new),)


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_lstm_cell": _lstm_cell,
}
