"""A source whose graph is settled only by a call: by the values of some inputs, or by their exact sizes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tritonexec.errors import BindingError, UnsupportedError
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.symbolic.algebra import evaluate
from tritonexec.ir.symbolic.expr import Dim, Symbol, lower, upper
from tritonexec.ir.types import TensorType, dtype_name

MAX_VALUE_ELEMENTS = 1024
REMEMBERED_CALLS = 64

Shapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, eq=False)
class GraphFamily:
    """`derive(values by position, shapes)` gives a member that takes those shapes, and perhaps others."""

    inputs: tuple[Node, ...]
    output_names: tuple[str, ...]
    value_inputs: tuple[int, ...]  # Empty where only the sizes matter.
    derive: Callable[[Mapping[int, torch.Tensor], Shapes], Graph] = field(repr=False)
    _members: OrderedDict[tuple[Hashable, Shapes], Graph] = field(
        default_factory=OrderedDict, init=False, repr=False
    )
    _lock: threading.Lock = field(default_factory=threading.Lock, init=False, repr=False)

    def specialise(self, tensors: Sequence[torch.Tensor]) -> Graph:
        """The graph for a call on `tensors`, one for each input. It takes the same inputs.

        Calls that one graph serves get the same object, so callers can cache by it. Reading a value
        input that lies on a GPU waits for that GPU.
        """
        self._check(tensors)
        values = {position: tensors[position].detach().cpu() for position in self.value_inputs}
        key = tuple((value.shape, repr(value.tolist())) for value in values.values())
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        with self._lock:
            if (key, shapes) not in self._members:
                known = (graph for (other, _), graph in self._members.items() if other == key)
                graph = next((each for each in known if _takes(each, shapes)), None)
                copies = {position: value.clone() for position, value in values.items()}
                self._members[key, shapes] = graph or self.derive(copies, shapes)
                if len(self._members) > REMEMBERED_CALLS:
                    self._members.popitem(last=False)
            self._members.move_to_end((key, shapes))
            return self._members[key, shapes]

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        if len(tensors) != len(self.inputs):
            raise BindingError(f"expected {len(self.inputs)} inputs, got {len(tensors)}")
        sizes: dict[Dim, int] = {}
        for position, (node, tensor) in enumerate(zip(self.inputs, tensors)):
            name, pairs = node.origin.name, list(zip(node.type.shape, tensor.shape))
            fits = tensor.dtype == node.type.dtype and tensor.ndim == node.type.rank
            if not fits or any(not lower(size) <= given <= upper(size) for size, given in pairs):
                found = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
                raise BindingError(f"input {name!r}: expected {node.type}, got {found}")
            for size, given in pairs:
                if isinstance(size, Symbol) and sizes.setdefault(size, given) != given:
                    raise BindingError(f"input {name!r}: {size} is {given} here, but {sizes[size]} elsewhere")
            if position in self.value_inputs and tensor.numel() > MAX_VALUE_ELEMENTS:
                raise BindingError(
                    f"input {name!r} decides a shape, so it may have at most {MAX_VALUE_ELEMENTS} elements"
                )

    def save(self, path: object) -> None:
        raise UnsupportedError(f"only a single graph can be saved, and this is a {self}")

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphFamily, (self.inputs, self.output_names, self.value_inputs, self.derive)

    def __str__(self) -> str:
        inputs = ", ".join(f"{node.origin.name}: {node.type}" for node in self.inputs)
        deciding = ", ".join(self.inputs[position].origin.name for position in self.value_inputs)
        cause = f"the values of {deciding}" if deciding else "the sizes of its inputs"
        return f"graph({inputs}) -> {', '.join(self.output_names)}, settled at each call by {cause}"


def sizes_of(types: Iterable[TensorType], shapes: Shapes) -> dict[str, int]:
    """The value of each symbol that is, by itself, a size in `types`."""
    pairs = (pair for each, shape in zip(types, shapes) for pair in zip(each.shape, shape))
    return {size.name: given for size, given in pairs if isinstance(size, Symbol)}


def _takes(graph: Graph, shapes: Shapes) -> bool:
    types = [node.type for node in graph.inputs]
    sizes = sizes_of(types, shapes)
    within = all(symbol.lo <= sizes[symbol.name] <= symbol.hi for symbol in graph.symbols)
    return within and shapes == tuple(tuple(evaluate(size, sizes) for size in each.shape) for each in types)
