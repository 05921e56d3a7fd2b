"""Lets a forward pass run with gradients enabled. Asking for them then fails, and never gives wrong ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from tritonexec.dynamo import nodes
from tritonexec.errors import UnsupportedError

Traced = tuple[Any, fx.Node]  # A value of this call, and its node.


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(x)
        return x

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnsupportedError(
            "tritonexec is for inference and does not compute gradients; train with another backend"
        )


def refuse_backward(args: Sequence[Any], written: Sequence[Traced], results: Sequence[Traced]) -> list[Any]:
    """Returns the results. Those, and the written arguments, get a `grad_fn` where eager torch gives one."""
    torch.autograd.graph.increment_version([x for x, _ in written])
    sources = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    with torch.enable_grad():
        for x, node in written:
            if not nodes.example(node).is_leaf:
                _NoGradient.apply(x, *sources)
        return [
            _NoGradient.apply(x.detach(), *sources)
            if torch.is_tensor(x) and nodes.example(node).requires_grad
            else x
            for x, node in results
        ]
