"""Decides whether a model is one graph, or a family with a graph for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from tritonexec.builder import GraphBuilder
from tritonexec.errors import BindingError, Error, GraphError, UnsupportedError
from tritonexec.frontends.onnx.folding import NeedsValues
from tritonexec.frontends.onnx.importer import import_graph
from tritonexec.frontends.onnx.lowering import LOWERINGS
from tritonexec.frontends.onnx.model import Body, Model, Operator
from tritonexec.frontends.onnx.open_sizes import Narrowing, NeedsSizes
from tritonexec.ir.blame import as_graph_error
from tritonexec.ir.family import MAX_VALUE_ELEMENTS, GraphFamily, NarrowedGraph, Shapes, sizes_of
from tritonexec.ir.graph import Graph
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.algebra import substitute
from tritonexec.ir.symbolic.expr import Dim, Symbol, variables_of
from tritonexec.ir.types import TensorType

_MAX_NARROWINGS = 512

# For ops that are left to their function bodies, the input that the body takes a shape from.
SHAPE_INPUTS = {
    "AffineGrid": 1,
    "BlackmanWindow": 0,
    "CenterCropPad": 1,
    "HammingWindow": 0,
    "HannWindow": 0,
    "Unpack": 1,
}
# Ops that read the values of only this many of their first inputs.
_VALUES_READ = {"Shape": 0, "Size": 0, "SequenceLength": 0, "EyeLike": 0, "CastLike": 1}


def convert(model: Model) -> Graph | GraphFamily:
    names, types = model.body.inputs, model.input_types
    try:
        graph = _most_general(model, {}, None)
    except NeedsSizes:
        deciding = _deciding_names(model.body)
    except NeedsValues as need:
        deciding = _deciding_names(model.body).union(() if need.role else need.names)
        if not all(name in deciding and _can_specialise(types[names.index(name)]) for name in need.names):
            raise _depends_on_data(need) from None
    except GraphError:
        if not _is_valid_for_sizes_of_one(model):
            raise
        return _family(model, ())
    else:
        if tuple(node.type for node in graph.inputs) == types:
            return graph
        return NarrowedGraph(graph.inputs, graph.outputs, fallback=_family(model, ()))
    positions = (i for i, name in enumerate(names) if name in deciding and _can_specialise(types[i]))
    return _family(model, tuple(positions))


def _is_valid_for_sizes_of_one(model: Model) -> bool:
    """An open size that is added to both a 3 and a 5 can only be a 1 that broadcasts."""
    symbols = variables_of(Symbol, *(size for each in model.input_types for size in each.shape))
    try:
        return bool(symbols and _most_general(model, {}, {each.name: 1 for each in symbols}))
    except (Error, NeedsValues):
        return False


def _family(model: Model, value_inputs: tuple[int, ...]) -> GraphFamily:
    g, pairs = GraphBuilder(), zip(model.body.inputs, model.input_types)
    inputs = tuple(g.input(name, each.shape, each.dtype).node for name, each in pairs)
    return GraphFamily(inputs, model.body.outputs, value_inputs, functools.partial(_member, model))


def _member(model: Model, values: Mapping[int, torch.Tensor], shapes: Shapes) -> Graph:
    """Pickled families name this function."""
    try:
        with as_graph_error("the ONNX model is malformed"):
            return _most_general(model, values, sizes_of(model.input_types, shapes))
    except NeedsValues as need:
        raise _depends_on_data(need) from None
    except GraphError as error:
        raise BindingError(f"the model cannot take these inputs: {error}") from error


def _most_general(model: Model, values: Mapping[int, torch.Tensor], sizes: Mapping[str, int] | None) -> Graph:
    """Leaves open all the sizes that it can. The others get their values in `sizes`, if there are any."""
    types, attempt = model.input_types, 0
    while True:
        attempt += 1
        change: dict[Symbol, Dim] = {}
        try:
            return import_graph(model, types, values)
        except Narrowing as narrowing:
            needed = narrowing.symbols
            if attempt < _MAX_NARROWINGS and narrowing.admits(sizes or {}):
                change = {narrowing.symbol: narrowing.replacement}
        except NeedsSizes as need:
            needed = variables_of(Symbol, *need.args)
        if not change:
            if sizes is None:
                raise NeedsSizes
            needed = needed or variables_of(Symbol, *(size for each in types for size in each.shape))
            change = _fix_some(needed, sizes)
        types = tuple(replace(t, shape=tuple(substitute(size, change) for size in t.shape)) for t in types)


def _fix_some(symbols: Sequence[Symbol], sizes: Mapping[str, int]) -> dict[Symbol, Dim]:
    """Sizes of 1 go first: once they broadcast, the others may be able to stay open."""
    require(symbols, "one of its shapes cannot be computed")
    known: dict[Symbol, Dim] = {each: sizes[each.name] for each in symbols if each.name in sizes}
    if not known:
        names = " and ".join(each.name for each in symbols)
        raise UnsupportedError(
            f"the model's structure depends on {names}: give one value in `sizes` for each"
        )
    return {each: size for each, size in known.items() if size == 1} or known


def _can_specialise(tensor: TensorType) -> bool:
    """Shapes, axes and pads are short vectors. Anything larger is data, and would compile at each call."""
    count = tensor.numel
    if isinstance(count, int):
        return count <= MAX_VALUE_ELEMENTS and (tensor.rank <= 1 or count <= 1)
    return tensor.rank == 1


def _depends_on_data(need: NeedsValues) -> UnsupportedError:
    names = ", ".join(map(repr, need.names))
    if need.role:
        return UnsupportedError(
            f"{need.wanted_by}: this control flow does not fold: its {need.role} depends on the input "
            f"{names}, and not only on constants and shapes"
        )
    return UnsupportedError(f"{need.wanted_by}: a shape that depends on the data in {names} is not supported")


_Search = Callable[[Body, frozenset[int]], frozenset[str]]


def _deciding_names(main: Body) -> frozenset[str]:
    """The names whose values some op needs at compile time."""

    @functools.cache
    def search(body: Body, outputs: frozenset[int]) -> frozenset[str]:
        needed = {name for position, name in enumerate(body.outputs) if position in outputs}
        for operator in reversed(body.operators):
            results = frozenset(i for i, name in enumerate(operator.outputs) if name and name in needed)
            needed |= _needed_by(operator, results, search)
        return frozenset(needed)

    return search(main, frozenset())


def _needed_by(operator: Operator, results: frozenset[int], search: _Search) -> set[str]:
    if function := operator.function:
        inside = search(function, results)
        return {name for name, formal in zip(operator.inputs, function.inputs) if formal in inside}
    lowering = LOWERINGS.get(operator.op)
    fixed = lowering.readers.keys() if lowering else {SHAPE_INPUTS.get(operator.op)}
    needed = {name for position, name in enumerate(operator.inputs) if position in fixed}
    if results:
        needed.update(operator.inputs[: _VALUES_READ.get(operator.op)])
    for body in operator.subgraphs:
        inside = search(body, frozenset(range(len(body.outputs)) if results else ()))
        needed |= inside.intersection(body.captures)
        needed.update(
            name for name, formal in zip(operator.inputs[::-1], body.inputs[::-1]) if formal in inside
        )
    return needed
