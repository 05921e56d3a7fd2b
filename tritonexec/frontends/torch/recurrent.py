"""Recurrent layers as single ops in a trace. Torch's own would call oneDNN, or fix a dynamic length."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonexec.utils import autocast
from tritonexec.utils.compat import pytree


def lstm(x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    if torch.is_tensor(state):
        raise NotImplementedError("packed sequences are not supported")
    return torch.ops.tritonexec.lstm(x, state, weights, *options)


def rnn(kind: str, x: Tensor, state: Tensor, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, ...]:
    """A GRU or a plain layer."""
    return torch.ops.tritonexec.rnn(x, kind, state, weights, *options)


def needs_own_op(x: Tensor, *args: Any) -> bool:
    """Torch's layer would fix a dynamic length, and a trace does not reach cuDNN's autocast."""
    is_packed, is_cast = torch.is_tensor(args[1]), x.is_cuda and torch.is_autocast_enabled("cuda")
    return not is_packed and (is_cast or not isinstance(x.shape[int(args[-1])], int))


def _autocast(op: Any, device_type: str, *args: Any) -> Any:
    """Casts as torch's layers do: cuDNN's always to float16, and the CPU's all but the state of a GRU."""
    dtype = torch.float16 if device_type == "cuda" else torch.get_autocast_dtype(device_type)
    cast = list(pytree.tree_map_only(Tensor, lambda x: x if x.dtype == torch.float64 else x.to(dtype), args))
    if (device_type, args[1]) == ("cpu", "gru"):
        cast[2] = args[2]
    with autocast.entered({}):
        return op(*cast)


def _results(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    *_, bidirectional, batch_first = options
    length, batch = x.shape[1::-1] if batch_first else x.shape[:2]
    dtype = torch.promote_types(x.dtype, state[0].dtype)
    outputs = x.new_empty(length, batch, state[0].shape[2] * (2 if bidirectional else 1), dtype=dtype)
    last = (x.new_empty(each.shape, dtype=dtype) for each in state)
    return outputs.transpose(0, 1) if batch_first else outputs, *last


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
for _op in (torch.ops.tritonexec.lstm.default, torch.ops.tritonexec.rnn.default):
    for _device_type, _key in autocast.DISPATCH_KEYS.items():
        _LIBRARY.impl(_op, functools.partial(_autocast, _op, _device_type), _key.name)
