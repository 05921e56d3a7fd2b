"""What ONNX's own op definitions say: versions, attributes, and bodies in terms of simpler ops."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx
import torch
from onnx import defs, helper

from tritonexec.errors import GraphError, UnsupportedError
from tritonexec.frontends.onnx.model import Body, Operator
from tritonexec.frontends.onnx.open_sizes import NeedsSizes
from tritonexec.frontends.onnx.tensors import ELEMENT_TYPES
from tritonexec.ir.types import TensorType

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # A later version of an op may mean something else, so it is refused.


@functools.lru_cache(maxsize=4096)
def find_schema(op: str, domain: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def version_problem(schema: defs.OpSchema, opset: int) -> str | None:
    if schema.domain:
        return None
    if opset > defs.onnx_opset_version():
        return f"opset {opset} is newer than onnx {onnx.__version__} knows"
    if schema.since_version > NEWEST_OPSET:
        return f"its version {schema.since_version} is newer than opset {NEWEST_OPSET}"
    oldest = find_schema(schema.name, "", max(opset, OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        return f"opset {opset} is older than {OLDEST_OPSET}; onnx.version_converter upgrades models"
    return None


def has_body(schema: defs.OpSchema) -> bool:
    return schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]


def check_signature(schema: defs.OpSchema, node: onnx.NodeProto) -> None:
    for kind, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise GraphError(f"it has {count} {kind}, but takes {bound}")
    # The last input may be variadic. If those have one type, none may be omitted.
    repeated = [each for each in schema.inputs[-1:] if each.is_homogeneous] * len(node.input)
    for formal, name in zip([*schema.inputs, *repeated], node.input):
        if not name and formal.option != defs.OpSchema.FormalParameterOption.Optional:
            raise GraphError(f"its input {formal.name} is required")
    formals: Mapping[str, Any] = schema.attributes
    given = {each.name: each for each in node.attribute}
    for name, attribute in given.items():
        if name not in formals:
            raise GraphError(f"version {schema.since_version} of the op has no attribute {name!r}")
        if attribute.type != int(formals[name].type):
            raise GraphError(f"its attribute {name!r} must be of type {formals[name].type.name}")
    for name in formals.keys() - given.keys():
        if formals[name].required:
            raise GraphError(f"its attribute {name!r} is required")


@functools.lru_cache(maxsize=4096)
def type_parameters(op: str, domain: str, opset: int, count: int) -> tuple[str | None, ...]:
    """For each input, a name that it shares with those that must have the same type."""
    schema = find_schema(op, domain, opset)
    formals = [each.type_str if each.is_homogeneous else None for each in schema.inputs] if schema else []
    return tuple(formals + formals[-1:] * count)[:count]


def function_body(
    operator: Operator, attributes: Mapping[str, Any], types: Sequence[TensorType | None]
) -> onnx.FunctionProto:
    """The op in terms of others, with the defaults of its attributes."""
    schema: Any = find_schema(operator.op, operator.domain, operator.opset)
    if schema.has_context_dependent_function:
        node = _node_proto(schema, operator, attributes)
        try:
            serialised = schema.get_context_dependent_function_with_opset_version(
                _nearest(schema.context_dependent_function_opset_versions, operator.opset),
                node.SerializeToString(),
                [_type_proto(each).SerializeToString() for each in types],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise GraphError(str(error)) from None
    else:
        serialised = schema.get_function_with_opset_version(
            _nearest(schema.function_opset_versions, operator.opset)
        )
    function = onnx.FunctionProto.FromString(serialised)
    if not function.node:
        if any(each and not isinstance(each.numel, int) for each in types):
            raise NeedsSizes  # Some bodies are written only for known sizes.
        raise UnsupportedError("ONNX defines no body for these attributes and input types")
    for position in range(len(function.output)):
        if not any(operator.outputs[position : position + 1]):
            function.output[position] = ""  # The body may not define what is not asked for.
    function.attribute_proto.extend(
        each.default_value for each in schema.attributes.values() if each.default_value.name
    )
    return function


def check_types(
    operator: Operator, attributes: Mapping[str, Any], types: Sequence[TensorType | None]
) -> None:
    """Asks ONNX's own inference whether the op takes inputs of these types, with these attributes."""
    schema = find_schema(operator.op, operator.domain, operator.opset)
    if schema is None or any(isinstance(each, torch.Tensor) for each in attributes.values()):
        return
    inputs = tuple("" if each is None else f"input {at}" for at, each in enumerate(types))
    outputs = tuple(f"output {at}" if name else "" for at, name in enumerate(operator.outputs))
    node = _node_proto(schema, replace(operator, inputs=inputs, outputs=outputs), attributes)
    try:
        onnx.shape_inference.infer_node_outputs(schema, node, dict(zip(inputs, map(_type_proto, types))))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise GraphError(str(error)) from None


def _node_proto(schema: Any, operator: Operator, attributes: Mapping[str, Any]) -> onnx.NodeProto:
    node = helper.make_node(operator.op, operator.inputs, operator.outputs, domain=operator.domain)
    for name, value in attributes.items():
        value = onnx.GraphProto.FromString(value.serialised) if isinstance(value, Body) else value
        kind: Any = int(schema.attributes[name].type)
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return node


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _type_proto(tensor: TensorType | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return helper.make_tensor_type_proto(ELEMENT_TYPES[tensor.dtype], shape)
