"""Recurrent layers as single ops in a trace. Torch's own would call oneDNN, or fix a dynamic length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def lstm(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    if torch.is_tensor(state):
        raise NotImplementedError("packed sequences are not supported")
    x, hidden, cell, *weights = _autocast([x, *state, *weights])
    return torch.ops.tritonexec.lstm(x, (hidden, cell), weights, *options)


def rnn(kind: str, x: Tensor, state: Tensor, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """A GRU or a plain layer."""
    x, state, *weights = _autocast([x, state, *weights])
    return torch.ops.tritonexec.rnn(x, kind, state, weights, *options)


def has_dynamic_length(x: Tensor, *args: Any) -> bool:
    is_packed = torch.is_tensor(args[1])
    return not is_packed and not isinstance(x.shape[int(args[-1])], int)


def _autocast(tensors: list[Tensor]) -> list[Tensor]:
    kind = tensors[0].device.type
    if not torch.is_autocast_enabled(kind) or tensors[0].dtype == torch.float64:
        return tensors
    return [each.to(torch.get_autocast_dtype(kind)) for each in tensors]


def _results(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    length, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    outputs = x.new_empty(length, batch, state[0].shape[2] * (2 if bidirectional else 1))
    return outputs.transpose(0, 1) if batch_first else outputs, *(x.new_empty(each.shape) for each in state)


_OPTIONS = (
    "Tensor[] weights, bool has_biases, int layers, float dropout, bool training, bool bidirectional, "
    "bool batch_first"
)
_LIBRARY = torch.library.Library("tritonexec", "FRAGMENT")
_LIBRARY.define(f"lstm(Tensor x, Tensor[] state, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define(f"rnn(Tensor x, str kind, Tensor state, {_OPTIONS}) -> (Tensor, Tensor)")
torch.library.register_fake("tritonexec::lstm", _results, lib=_LIBRARY)
torch.library.register_fake(
    "tritonexec::rnn", lambda x, _, state, *rest: _results(x, [state], *rest), lib=_LIBRARY
)
