"""`nn.TransformerEncoder` drops padded positions in eager torch, and computes them under any tracer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from tritonexec.frontends.torch import patches


def padding_dropped() -> AbstractContextManager[Any]:
    """Surrounds a trace."""
    forward = dropping_padding(lambda: True)
    return patches.intercept(
        nn.TransformerEncoder, "forward", lambda _, __, *args, **kw: forward(*args, **kw)
    )


def dropping_padding(is_tracing: Callable[[], bool]) -> Callable[..., Tensor]:
    """A replacement for the encoder's `forward`. While `is_tracing`, it gives eager torch's result."""
    original, drop = nn.TransformerEncoder.forward, _drop_padding

    def forward(
        self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        output = original(self, src, mask, src_key_padding_mask, is_causal)
        is_padded = src_key_padding_mask is not None and mask is None
        return drop(self, src, output, src_key_padding_mask) if is_padded and is_tracing() else output

    # TorchScript compiles the wrapped function's source, and looks up its names in the wrapper's globals.
    moved = FunctionType(
        forward.__code__, original.__globals__, None, forward.__defaults__, forward.__closure__
    )
    return functools.update_wrapper(moved, original)


def _drop_padding(encoder: nn.TransformerEncoder, src: Tensor, output: Tensor, mask: Tensor) -> Tensor:
    """Eager torch has zeros there before its last norm, if all padding is at the ends of its rows."""
    if not _uses_nested_tensors(encoder, src):
        return output
    padded = mask != 0
    is_at_ends = (padded[:, 1:] | ~padded[:, :-1]).all()
    zeros = output.new_zeros(1, 1, output.shape[2])
    filler = zeros if encoder.norm is None else encoder.norm(zeros)
    return torch.where((padded & is_at_ends).unsqueeze(2), filler, output)


def _uses_nested_tensors(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    tensors = [src, *encoder.layers[0].parameters()]
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return (
        getattr(encoder, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
        and src.ndim == 3
        and not (encoder.layers[0].training or needs_grad or torch.is_autocast_enabled())
        and not any(hasattr(each, "__tensor_flatten__") for each in tensors)
    )
