"""Sources that need several graphs: one for each value of some inputs, or for each of their exact sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch

from tritonexec.errors import BindingError, Error, UnsupportedError
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.symbolic.algebra import evaluate
from tritonexec.ir.symbolic.expr import Dim, Symbol, lower, upper
from tritonexec.ir.types import TensorType, dtype_name
from tritonexec.utils.lru import LruCache

MAX_VALUE_ELEMENTS = 1024
MAX_CACHED_CALLS = 64

Shapes = tuple[tuple[int | None, ...], ...]  # None is a size that should stay dynamic.


@dataclass(frozen=True, eq=False)
class GraphFamily:
    """`derive(values by position, shapes)` gives a member that takes those shapes, and perhaps others."""

    inputs: tuple[Node, ...]
    output_names: tuple[str, ...]
    value_inputs: tuple[int, ...]  # Empty where only the sizes matter.
    derive: Callable[[Mapping[int, torch.Tensor], Shapes], Graph] = field(repr=False)
    _members: LruCache[tuple[Hashable, Shapes], Graph] = field(
        default_factory=lambda: LruCache(MAX_CACHED_CALLS), init=False, repr=False
    )

    def specialise(self, tensors: Sequence[torch.Tensor]) -> Graph:
        """The graph for a call on `tensors`, one for each input. It takes the same inputs.

        Calls that one graph serves get the same object, so callers can cache by it. Reading a value
        input that lies on a GPU waits for that GPU.
        """
        self._check(tensors)
        values = {position: tensors[position].detach().cpu() for position in self.value_inputs}
        key = tuple((value.shape, repr(value.tolist())) for value in values.values())
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)

        def find_or_derive() -> Graph:
            known = (graph for (other, _), graph in self._members.items() if other == key)
            copies = {position: value.clone() for position, value in values.items()}
            return next((each for each in known if _takes(each, shapes)), None) or self.derive(copies, shapes)

        return self._members.get_or_make((key, shapes), find_or_derive)

    def member_for(self, sizes: Mapping[str, Any]) -> tuple[Graph, dict[str, Any]]:
        """One graph for all of `sizes`, as `tx.build` takes them, and those that are still dynamic in it."""
        if self.value_inputs:
            raise UnsupportedError(f"plans cannot be built ahead of time for {self}. {self.advice}")
        names = [symbol.name for symbol in Graph(self.inputs, ()).symbols]
        if not isinstance(sizes, Mapping) or not set(sizes) <= set(names):
            raise Error(f"the model's dynamic sizes are {names}, got {sizes!r}")
        choices = {name: _size_choices(name, each) for name, each in sizes.items()}
        fixed = {name: int(each[0]) for name, each in choices.items() if len(each) == 1}
        shapes = tuple(
            tuple(size if isinstance(size, int) else fixed.get(str(size)) for size in node.type.shape)
            for node in self.inputs
        )
        graph = self.derive({}, shapes)
        # Sizes that the graph needs to be equal have become one, under either's name.
        axes = (pair for a, b in zip(self.inputs, graph.inputs) for pair in zip(a.type.shape, b.type.shape))
        return graph, {
            new.name: choices[str(old)]
            for old, new in axes
            if isinstance(new, Symbol) and str(old) in choices
        }

    @property
    def advice(self) -> str:
        """How to get one graph, which can be saved."""
        if self.value_inputs:
            return "Make those inputs constants in the model itself"
        return "Give the sizes that it depends on one value each, with tx.build(model, sizes={...})"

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
        raise UnsupportedError(f"there is no one graph to save for {self}. {self.advice}")

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphFamily, (self.inputs, self.output_names, self.value_inputs, self.derive)

    def __str__(self) -> str:
        inputs = ", ".join(f"{node.origin.name}: {node.type}" for node in self.inputs)
        deciding = ", ".join(self.inputs[position].origin.name for position in self.value_inputs)
        cause = f"the values of {deciding}" if deciding else "the sizes of its inputs"
        return f"graph({inputs}) -> {', '.join(self.output_names)}, specialised at each call on {cause}"


@dataclass(frozen=True, eq=False, repr=False)
class NarrowedGraph(Graph):
    """A graph for the usual calls of a source that declares looser shapes, as with `[n] + [m]`.

    It takes `m == n`. `fallback` has the graphs for other calls, such as one in which `m` is 1.
    """

    fallback: GraphFamily = field(kw_only=True)


def fallback_member(graph: Graph, fallback: GraphFamily, tensors: Sequence[torch.Tensor]) -> Graph | None:
    """The graph for a call that `graph` cannot take. None if it can, or if no graph can."""
    if not _takes(graph, tuple(tuple(tensor.shape) for tensor in tensors)):
        with contextlib.suppress(BindingError):  # The runtime's own check of `graph` explains it better.
            return fallback.specialise(tensors)
    return None


def sizes_of(types: Iterable[TensorType], shapes: Shapes) -> dict[str, int]:
    """The value of each symbol that is, by itself, a size in `types`."""
    pairs = (pair for each, shape in zip(types, shapes) for pair in zip(each.shape, shape))
    return {size.name: given for size, given in pairs if isinstance(size, Symbol) and given is not None}


def _size_choices(name: str, given: Any) -> Sequence[Any]:
    choices = given if isinstance(given, range) else list(given) if isinstance(given, Iterable) else [given]
    if not choices or not all(
        isinstance(each, Integral) and int(each) >= 0 for each in (choices[0], choices[-1])
    ):
        raise Error(f"the size {name} takes integers from 0 up, got {given!r}")
    return choices


def _takes(graph: Graph, shapes: Shapes) -> bool:
    types = [node.type for node in graph.inputs]
    sizes = sizes_of(types, shapes)
    within = all(symbol.lo <= sizes.get(symbol.name, -1) <= symbol.hi for symbol in graph.symbols)
    return within and shapes == tuple(tuple(evaluate(size, sizes) for size in each.shape) for each in types)
