"""Gives a program its own copy of a graph's weights and initial state, once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

import torch

from tritonexec.errors import Error
from tritonexec.ir.graph import Graph, Node, Stored


def download(graph: Graph) -> Graph:
    """The graph with its tensors on the host. They keep their strides, and tied ones stay tied."""
    spans: dict[Hashable, torch.Tensor] = {}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        span = tensor.detach().as_strided((last + 1 if tensor.numel() else 0,), (1,))
        if (key := view_key(span)) not in spans:
            spans[key] = _host_copy(span)
        return spans[key].as_strided(tensor.shape, tensor.stride())

    return graph if all(each.is_cpu for each in _tensors(graph)) else _with_tensors(graph, moved)


class Owner:
    """Copies each tensor that is not dense, or that belongs to `borrowed`, the caller's graph."""

    def __init__(self, borrowed: Graph | None = None) -> None:
        self._callers = set(map(_storage, _tensors(borrowed) if borrowed else ()))
        # Each original is held beside its copy, so that no other tensor can get its address.
        self._copies: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def own(self, graph: Graph) -> Graph:
        """The graph on dense host tensors that nothing else can change."""
        return _with_tensors(graph, self._own)

    def alias(self, graph: Graph) -> Graph:
        """A graph for debugging: it shares the copies so far, and else points at the caller's tensors."""
        return _with_tensors(graph, lambda x: self._own(x) if view_key(x) in self._copies else x.detach())

    def _own(self, tensor: torch.Tensor) -> torch.Tensor:
        if (key := view_key(tensor)) not in self._copies:
            fills_storage = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
            keep = fills_storage and _storage(tensor) not in self._callers
            self._copies[key] = tensor, tensor.detach() if keep else _host_copy(tensor)
        return self._copies[key][1]


def view_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that read the same memory in the same way, as tied weights do."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def _tensors(graph: Graph) -> list[torch.Tensor]:
    return [node.op.tensor for node in graph.nodes if isinstance(node.op, Stored)]


def _storage(tensor: torch.Tensor) -> Hashable:
    return tensor.device, tensor.untyped_storage().data_ptr()


def _host_copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def _with_tensors(graph: Graph, change: Callable[[torch.Tensor], torch.Tensor]) -> Graph:
    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if isinstance(op, Stored):
            try:
                op = dataclasses.replace(op, tensor=change(op.tensor))
            except RuntimeError as error:
                raise Error(f"cannot copy {op.name!r}, a {node.type}, to host memory: {error}") from None
        return dataclasses.replace(node, op=op, inputs=inputs)

    return graph.map(rebuild)
