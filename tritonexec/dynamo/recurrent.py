"""Has Dynamo capture `nn.LSTM`, `nn.GRU` and `nn.RNN` for this backend. By default it leaves them out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables.builder import VariableBuilder


def capture_recurrent_layers(backend: Callable[..., Any]) -> None:
    """Turns on `allow_rnn` only while Dynamo traces for `backend`, so that other backends see no change."""
    wrap_module = VariableBuilder.wrap_module

    @functools.wraps(wrap_module)
    def wrap(builder: Any, module: torch.nn.Module) -> Any:
        if isinstance(module, torch.nn.RNNBase) and _backend_of(builder) is backend:
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(builder, module)
        return wrap_module(builder, module)

    VariableBuilder.wrap_module = wrap  # type: ignore[method-assign, assignment]


def _backend_of(builder: Any) -> Any:
    return getattr(builder.tx.output.compiler_fn, "compiler_fn", None)
