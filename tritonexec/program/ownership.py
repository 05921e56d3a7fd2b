"""Gives a program its own copy of a graph's weights and initial state, once."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence

import torch

from tritonexec.errors import Error
from tritonexec.ir.graph import Constant, Graph, Node, State, Stored
from tritonexec.ir.types import INTEGER_OF_WIDTH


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

    def share(self, graphs: Sequence[Graph], held: Sequence[Graph]) -> None:
        """Takes each tensor of `held` as the copy of its like in `graphs`, so that it is in memory once.

        A weight that was worked out from a folded one, and folded again, may differ by its rounding.
        """
        by_stem: dict[str, list[torch.Tensor]] = {}
        by_start: dict[Hashable, list[torch.Tensor]] = {}
        for op in {op: None for graph in held for op in _stored(graph)}:
            by_stem.setdefault(_stem(op), []).append(op.tensor)
            by_start.setdefault(_start(op.tensor), []).append(op.tensor)
        for op in {op: None for graph in graphs for op in _stored(graph)}:
            tensor = op.tensor
            equal = (each for each in by_start.get(_start(tensor), ()) if _bits(each).equal(_bits(tensor)))
            close = (each for each in by_stem.get(_stem(op), ()) if _is_within_rounding(tensor, each))
            if (like := next(itertools.chain(equal, close), None)) is not None:
                self._copies[view_key(tensor)] = tensor, like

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


def with_state(graph: Graph, names: Collection[str]) -> Graph:
    """Makes state of the buffers that this graph only reads, but one that it shares them with writes."""

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if isinstance(op, Constant) and op.name in names:
            op = State(op.name, op.tensor)
        return dataclasses.replace(node, op=op, inputs=inputs)

    return graph.map(rebuild) if names else graph


def _stored(graph: Graph) -> list[Stored]:
    return [node.op for node in graph.nodes if isinstance(node.op, Stored)]


def _tensors(graph: Graph) -> list[torch.Tensor]:
    return [op.tensor for op in _stored(graph)]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(INTEGER_OF_WIDTH[tensor.itemsize])


def _start(tensor: torch.Tensor) -> Hashable:
    """Equal for equal tensors, and for few others."""
    return tensor.dtype, tensor.shape, *_bits(tensor).flatten()[:16].tolist()


def _stem(op: Stored) -> str:
    """The name of the source's weight that a prepared one comes from."""
    return op.name.partition("~")[0]


def _is_within_rounding(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape) or not a.is_floating_point() or a.itemsize == 1:
        return False
    limits = torch.finfo(a.dtype)
    return a.allclose(b, rtol=limits.eps, atol=limits.eps * limits.smallest_normal)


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
