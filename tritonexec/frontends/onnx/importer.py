"""Walks a model's operators once, and lowers each into a builder."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from tritonexec.builder import GraphBuilder, Value
from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.frontends.onnx import schemas
from tritonexec.frontends.onnx.folding import Folder, NeedsValues, literal
from tritonexec.frontends.onnx.lowering import LOWERINGS, USE_BODY
from tritonexec.frontends.onnx.model import Body, Model, Operator, Reference
from tritonexec.frontends.onnx.narrow import Nibbles, element_type
from tritonexec.frontends.onnx.parser import MAX_NESTING, parse_function
from tritonexec.ir.blame import as_graph_error, blame
from tritonexec.ir.graph import Graph
from tritonexec.ir.primitives import Reshape
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.types import TensorType, dtype_name

MAX_OPERATORS = 200_000  # Once functions are expanded and loops unrolled.

_MOVES = (
    "Flatten",
    "Identity",
    "Pad",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)  # They take 4-bit types.


def import_graph(model: Model, types: Sequence[TensorType], values: Mapping[int, torch.Tensor]) -> Graph:
    """The graph for inputs of these types, of which some are known to hold these values."""
    importer, body = _OnnxImporter(), model.body
    g = importer.g
    scope = {name: g.input(name, each.shape, each.dtype) for name, each in zip(body.inputs, types)}
    scope |= {body.inputs[position]: literal(g, tensor) for position, tensor in values.items()}
    scope |= {name: Nibbles(g, scope[name].node) for name in model.four_bit_inputs}
    scope |= {name: literal(g, tensor, name) for name, tensor in body.initializers.items()}
    results = importer.run(body, _Frame(ChainMap(scope), {}, "", 0))
    for name, result, declared in zip(body.outputs, results, model.output_dtypes):
        if not isinstance(result, Value):
            raise UnsupportedError(f"the output {name!r} is a sequence or is absent; outputs must be tensors")
        if declared not in (None, result.dtype, element_type(result)):
            raise GraphError(f"the output {name!r} is declared as {declared}, but is {result.node.type}")
    return g.graph(list(zip(body.outputs, results)))


@dataclass(frozen=True)
class _Frame:
    values: ChainMap[str, Any]  # Tensors, lists for sequences, and None for what is absent.
    attributes: Mapping[str, Any]  # Of the call of the enclosing function.
    prefix: str
    depth: int


class _OnnxImporter:
    def __init__(self) -> None:
        self.g = GraphBuilder()
        self.folder = Folder()
        self.lowered = 0

    def run(self, body: Body, frame: _Frame) -> list[Any]:
        require(frame.depth <= MAX_NESTING, f"subgraphs and functions nest deeper than {MAX_NESTING}")
        self.lowered += len(body.operators) or 1
        if self.lowered > MAX_OPERATORS:
            raise UnsupportedError(f"the model expands to more than the limit of {MAX_OPERATORS} ops")
        for operator in body.operators:
            with _errors_at(operator):
                results = self.lower(operator, frame)
                problem = f"the op gives {len(results)} outputs, but the node lists {len(operator.outputs)}"
                require(not any(operator.outputs[len(results) :]), problem)
            frame.values.update((name, each) for name, each in zip(operator.outputs, results) if name)
        return [frame.values[name] if name else None for name in body.outputs]

    def lower(self, operator: Operator, frame: _Frame) -> Sequence[Any]:
        operands = [frame.values[name] if name else None for name in operator.inputs]
        attributes = {
            name: frame.attributes[value.name] if isinstance(value, Reference) else value
            for name, value in operator.attributes.items()
            if not isinstance(value, Reference) or value.name in frame.attributes
        }
        name = frame.prefix + next(filter(None, operator.outputs))
        if operator.function:
            return self.call(operator.function, operands, attributes, replace(frame, prefix=f"{name}/"))
        _require_matching_types(operator, operands)
        lowering = LOWERINGS.get(operator.key)
        call = _CallInFrame(self.g, operator.opset, operands, operator.outputs, self, frame)
        if lowering and operator.subgraphs:  # The ops inside control flow keep their own names.
            return lowering(call, attributes)
        is_single = sum(map(bool, operator.outputs)) == 1
        with self.g.origin(operator.op, name if is_single else f"{name}/{operator.op}"):
            results = lowering(call, attributes) if lowering else USE_BODY
            if results is USE_BODY:
                results = (
                    *self.call(_definition(operator, operands, attributes), operands, attributes, frame),
                )
            results = results if isinstance(results, tuple) else (results,)
            if operator.op in _MOVES and isinstance(operands[0], Nibbles):
                results = (Nibbles(self.g, results[0].node),)
            results = [self.folder.folded(each) if isinstance(each, Value) else each for each in results]
        if is_single:
            return results
        return [
            self.named(each, operator.op, frame.prefix + name)
            for each, name in zip(results, operator.outputs)
        ]

    def named(self, result: Any, op: str, name: str) -> Any:
        """Gives one of an op's several results its own name, through a reshape that costs nothing."""
        if not isinstance(result, Value) or not result.node.inputs:
            return result
        with self.g.origin(op, name):
            return self.g.emit(Reshape(result.shape), result)

    def call(
        self, body: Body, operands: Sequence[Any], attributes: Mapping[str, Any], frame: _Frame
    ) -> list[Any]:
        require(len(operands) <= len(body.inputs), f"it takes {len(body.inputs)} inputs, got {len(operands)}")
        values = ChainMap(dict.fromkeys(body.inputs) | dict(zip(body.inputs, operands)))
        return self.run(body, _Frame(values, {**body.defaults, **attributes}, frame.prefix, frame.depth + 1))


@dataclass
class _CallInFrame:
    g: GraphBuilder
    opset: int
    operands: Sequence[Any]
    outputs: Sequence[str]
    importer: _OnnxImporter
    frame: _Frame

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def elements(self, value: Value) -> list[Any]:
        return self.importer.folder.elements(value)

    def run(self, body: Body, *arguments: Any) -> list[Any]:
        problem = f"its subgraph takes {len(body.inputs)} inputs, got {len(arguments)}"
        require(len(arguments) == len(body.inputs), problem)
        values = {name: literal(self.g, tensor) for name, tensor in body.initializers.items()}
        scope = self.frame.values.new_child(values | dict(zip(body.inputs, arguments)))
        return self.importer.run(body, replace(self.frame, values=scope, depth=self.frame.depth + 1))


def _definition(operator: Operator, operands: Sequence[Any], attributes: Mapping[str, Any]) -> Body:
    types = [each.node.type if isinstance(each, Value) else None for each in operands]
    present = tuple(name if each is not None else "" for name, each in zip(operator.inputs, operands))
    proto = schemas.function_body(replace(operator, inputs=present), attributes, types)
    return parse_function(proto, operator.opsets)


def _require_matching_types(operator: Operator, operands: Sequence[Any]) -> None:
    """ONNX never promotes, where the builder would."""
    parameters = schemas.type_parameters(operator.op, operator.domain, operator.opset, len(operands))
    dtypes: dict[str, torch.dtype] = {}
    for parameter, each in zip(parameters, operands):
        if parameter and isinstance(each, Value) and dtypes.setdefault(parameter, each.dtype) != each.dtype:
            first, second = dtype_name(dtypes[parameter]), dtype_name(each.dtype)
            raise GraphError(f"its inputs must have one element type, got {first} and {second}")


@contextmanager
def _errors_at(operator: Operator) -> Iterator[None]:
    try:
        with blame(str(operator)), as_graph_error("its inputs and attributes do not fit together"):
            yield
    except NeedsValues as need:
        need.wanted_by = need.wanted_by or str(operator)
        raise
