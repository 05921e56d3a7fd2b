"""Reads the dynamic sizes from the example inputs. They choose the plan to show before any call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tritonexec.errors import BindingError
from tritonexec.ir.graph import Graph
from tritonexec.ir.symbolic.expr import Symbol, terms


def example_sizes(graph: Graph, source: Any, example_inputs: Any) -> dict[str, int]:
    """The value of each symbol in the example. These are hints, so one that does not fit is no error."""
    sizes: dict[str, int] = {}
    for node, tensor in zip(graph.inputs, _tensors(graph, source, example_inputs) if graph.symbols else ()):
        for size, given in zip(node.type.shape, getattr(tensor, "shape", ())):
            polynomial = terms(size)
            offset = polynomial.pop((), 0)
            match list(polynomial.items()):
                case [((Symbol() as symbol,), scale)] if symbol.lo <= (given - offset) // scale <= symbol.hi:
                    sizes.setdefault(symbol.name, int((given - offset) // scale))
    return sizes


def _tensors(graph: Graph, source: Any, example_inputs: Any) -> list[Any]:
    kwargs: Mapping[str, Any]
    if example_inputs is None:
        is_exported = type(source).__name__ == "ExportedProgram"
        args, kwargs = (source.example_inputs if is_exported else None) or ((), {})
    elif isinstance(example_inputs, Mapping):
        args, kwargs = (), example_inputs
    else:
        args, kwargs = example_inputs if isinstance(example_inputs, tuple | list) else (example_inputs,), {}
    if graph.calling is None:
        return list(args) or [kwargs.get(node.origin.name) for node in graph.inputs]
    try:
        return graph.calling.flatten(args, kwargs)
    except BindingError:
        return []
