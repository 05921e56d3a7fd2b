"""Sources that need several graphs: one for each case of some inputs' values, or of their sizes."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from tritonexec.errors import BindingError, Error, UnsupportedError
from tritonexec.ir.graph import Graph, Node, WeightNames
from tritonexec.ir.primitives import reference
from tritonexec.ir.primitives.control import all_measures
from tritonexec.ir.size_choices import size_choices, within
from tritonexec.ir.specialise import sizes_of
from tritonexec.ir.symbolic.algebra import evaluate
from tritonexec.ir.symbolic.expr import Dim, Symbol, lower, upper
from tritonexec.ir.types import TensorType, dtype_name
from tritonexec.utils.lru import LruCache

MAX_VALUE_ELEMENTS = 1024
MAX_CACHED_CALLS = 64

Shapes = tuple[tuple[int | None, ...], ...]  # None is a size that should stay dynamic.


@dataclass(frozen=True, eq=False, repr=False)
class Member(Graph):
    """A graph for the calls in which every output of `premise`, a graph on some of its inputs, is true."""

    premise: Graph = field(kw_only=True)

    def signature(self) -> Member:
        """What decides which calls it takes, without its weights."""
        return Member(self.inputs, (), premise=self.premise)

    def admits(self, values: Mapping[int, torch.Tensor], shapes: Shapes) -> bool:
        if not _takes(self, shapes):
            return False
        positions = {node.op: position for position, node in enumerate(self.inputs)}
        operands = [values[positions[node.op]] for node in self.premise.inputs]
        sizes = sizes_of((node.type for node in self.inputs), shapes)
        try:
            return all(each.all() for each in reference.evaluate(self.premise, operands, sizes=sizes))
        except (Error, RuntimeError):  # An index out of range, in a test that an earlier one has ruled out.
            return False


class Source(ABC):
    """Derives a family's members."""

    @abstractmethod
    def __call__(self, values: Mapping[int, torch.Tensor], shapes: Shapes) -> Member:
        """The member for a call with these shapes and these values by position. It may take others too."""

    @abstractmethod
    def members(
        self, sizes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[torch.Tensor]]
    ) -> tuple[list[Member], str | None]:
        """The members for all these cases, and what else must be named to have those that are left."""

    @abstractmethod
    def weights(self) -> Mapping[str, torch.Tensor]: ...

    @abstractmethod
    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> Source: ...


class Tracer(ABC):
    """Derives the members of a torch source, which has left its weights to the program."""

    @abstractmethod
    def __call__(self, shapes: Sequence[tuple[int, ...]], lent: Mapping[str, torch.Tensor]) -> Member:
        """The member for a call with these shapes. `lent` has the program's weights and initial state."""

    def weights(self) -> tuple[Mapping[str, torch.Tensor], WeightNames]:
        """Those that it keeps itself, since no member has used them."""
        return {}, WeightNames()

    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> Tracer:
        return self


@dataclass(frozen=True, eq=False)
class GraphFamily:
    inputs: tuple[Node, ...]
    output_names: tuple[str, ...]
    value_inputs: tuple[int, ...]  # Empty where only the sizes matter.
    # A `Source`, except in pickles of version 1. None in a file that holds only the `known` members.
    derive: Callable[[Mapping[int, torch.Tensor], Shapes], Graph] | None = field(repr=False)
    known: tuple[Member, ...] = field(default=(), repr=False)
    tracer: Tracer | None = field(default=None, repr=False)  # In place of `derive`, for a torch source.
    _members: LruCache[tuple[Hashable, Shapes], Graph] = field(
        default_factory=lambda: LruCache(MAX_CACHED_CALLS), init=False, repr=False
    )

    def specialise(self, tensors: Sequence[torch.Tensor]) -> Graph:
        """The graph for a call on `tensors`, one for each input. It takes the same inputs.

        Calls that one graph serves get the same object, so callers can cache by it. Reading a value
        input that lies on a GPU waits for that GPU.
        """
        self._check(tensors)
        small = (at for at in self.value_inputs if tensors[at].numel() <= MAX_VALUE_ELEMENTS)
        values = {position: tensors[position].detach().to("cpu", copy=True) for position in small}
        key = tuple((value.shape, repr(value.tolist())) for value in values.values())
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)

        def find_or_derive() -> Graph:
            for graph in dict.fromkeys([*self.known, *(graph for _, graph in self._members.items())]):
                if isinstance(graph, Member) and graph.admits(values, shapes):
                    return graph
            if self.derive is None:
                given = [f"{self.inputs[at].origin.name} = {value.tolist()}" for at, value in values.items()]
                case = ", ".join([*given, f"the shapes {[*map(list, shapes)]}"])
                raise BindingError(
                    f"the program was not built for {case}: build it again, and name this case in `sizes`"
                )
            return self.derive(values, shapes)

        return self._members.get_or_make((key, shapes), find_or_derive)

    def members_for(self, sizes: Mapping[str, Any]) -> tuple[list[tuple[Member, dict[str, Any]]], str | None]:
        """The members for `sizes`, as `tx.build` takes them, each with the sizes that are dynamic in it.

        Also says what else `sizes` would have to name for there to be all of them.
        """
        deciding = {self.inputs[at].origin.name: self.inputs[at].type for at in self.value_inputs}
        names = [*(symbol.name for symbol in Graph(self.inputs, ()).symbols), *deciding]
        if not isinstance(sizes, Mapping):
            raise Error(f"the model's dynamic sizes are {names}, got {sizes!r}")
        if not isinstance(self.derive, Source):
            raise UnsupportedError("this program has lost its model, so it cannot build further cases")
        values = {
            name: _value_choices(name, each, deciding[name])
            for name, each in sizes.items()
            if name in deciding
        }
        choices = {
            name: size_choices(Symbol(name), each) for name, each in sizes.items() if name not in deciding
        }
        members, missing = self.derive.members(choices, values)
        measured = {each.symbol.name for member in members for each in all_measures(member)}
        if not set(sizes) <= {*names, *measured}:
            raise Error(f"the model's dynamic sizes are {[*names, *sorted(measured)]}, got {sizes!r}")
        pairs = ((member, self._dynamic_in(member, choices)) for member in members)
        return [(member, dynamic) for member, dynamic in pairs if all(dynamic.values())], missing

    def _dynamic_in(self, member: Graph, choices: Mapping[str, Sequence[int]]) -> dict[str, Any]:
        # Sizes that the graph needs to be equal have become one, under either's name.
        axes = (pair for a, b in zip(self.inputs, member.inputs) for pair in zip(a.type.shape, b.type.shape))
        pairs = [*axes, *((each.symbol, each.symbol) for each in all_measures(member))]
        return {
            new.name: within(new, choices[str(old)])
            for old, new in pairs
            if isinstance(new, Symbol) and str(old) in choices
        }

    def _check(self, tensors: Sequence[torch.Tensor]) -> None:
        if len(tensors) != len(self.inputs):
            raise BindingError(f"expected {len(self.inputs)} inputs, got {len(tensors)}")
        sizes: dict[Dim, int] = {}
        for node, tensor in zip(self.inputs, tensors):
            name, pairs = node.origin.name, list(zip(node.type.shape, tensor.shape))
            fits = tensor.dtype == node.type.dtype and tensor.ndim == node.type.rank
            if not fits or any(not lower(size) <= given <= upper(size) for size, given in pairs):
                found = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
                raise BindingError(f"input {name!r}: expected {node.type}, got {found}")
            for size, given in pairs:
                if isinstance(size, Symbol) and sizes.setdefault(size, given) != given:
                    raise BindingError(f"input {name!r}: {size} is {given} here, but {sizes[size]} elsewhere")

    def save(self, path: object) -> None:
        raise UnsupportedError(f"there is no one graph to save for {self}. Save its program")

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphFamily, (self.inputs, self.output_names, self.value_inputs, self.derive, self.known)

    def __str__(self) -> str:
        inputs = ", ".join(f"{node.origin.name}: {node.type}" for node in self.inputs)
        deciding = ", ".join(self.inputs[position].origin.name for position in self.value_inputs)
        cause = f"the values of {deciding}" if deciding else "the sizes of its inputs"
        return f"graph({inputs}) -> {', '.join(self.output_names)}, specialised at each call on {cause}"


@dataclass(frozen=True, eq=False, repr=False)
class NarrowedGraph(Graph):
    """A graph for the usual calls of a source that declares looser shapes. `fallback` has those for others.

    For ONNX's `[n] + [m]` it takes `m == n`, and leaves out `m == 1`. For torch it is the example's trace.
    """

    fallback: GraphFamily = field(kw_only=True)


def fields_of(graph: Graph) -> dict[str, Any]:
    """What it takes to make the same graph as a `Member` or a `NarrowedGraph`."""
    return {each.name: getattr(graph, each.name) for each in fields(Graph)}


def fallback_member(graph: Graph, fallback: GraphFamily, tensors: Sequence[torch.Tensor]) -> Graph | None:
    """The graph for a call that `graph` cannot take. None if it can, or if no graph can."""
    if not _takes(graph, tuple(tuple(tensor.shape) for tensor in tensors)):
        with contextlib.suppress(BindingError):  # The runtime's own check of `graph` explains it better.
            return fallback.specialise(tensors)
    return None


def _value_choices(name: str, given: Any, kind: TensorType) -> list[torch.Tensor]:
    """`given` is one value of an input, or a list of them."""
    try:
        given = given.tolist() if hasattr(given, "tolist") else given
        items = list(given) if isinstance(given, Iterable) else [given]
        are_cases = kind.numel == 1 or all(isinstance(each, Iterable) for each in items)
        shape = [size if isinstance(size, int) else -1 for size in kind.shape]
        return [
            torch.as_tensor(each, dtype=kind.dtype, device="cpu").reshape(shape)
            for each in (items if are_cases else [items])
        ]
    except (RuntimeError, TypeError, ValueError):
        raise Error(f"the input {name!r} takes values of {kind}, got {given!r}") from None


def _takes(graph: Graph, shapes: Shapes) -> bool:
    types = [node.type for node in graph.inputs]
    sizes = sizes_of(types, shapes)
    within = all(symbol.lo <= sizes.get(symbol.name, -1) <= symbol.hi for symbol in graph.symbols)
    return within and shapes == tuple(tuple(evaluate(size, sizes) for size in each.shape) for each in types)
