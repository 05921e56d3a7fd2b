"""The table of lowerings: functions that write an ONNX op in terms of the builder's ops.

A lowering's signature is its whole declaration. Positional parameters are the op's inputs, and keyword
parameters its attributes; one that is both was an attribute in an older opset. An input that is
annotated as a number or a list is computed at compile time. A first parameter `call` gets the context.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

from tritonexec.builder import GraphBuilder, Value
from tritonexec.frontends.onnx.model import Body
from tritonexec.frontends.onnx.open_sizes import broadcast_shape, exact
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Expr

F = TypeVar("F", bound=Callable[..., Any])

MAX_STEPS = 2048  # Of one loop, scan or recurrent layer, all of which are unrolled.

USE_BODY = object()  # A lowering returns this to use ONNX's function body for a rare form of its op.


class OperatorCall(Protocol):
    g: GraphBuilder
    opset: int
    operands: Sequence[Any]
    outputs: Sequence[str]

    def wants(self, output: int) -> bool: ...

    def elements(self, value: Value) -> list[Any]:
        """The numbers and sizes in `value`. Raises `NeedsValues` if they come from the graph's inputs."""

    def run(self, body: Body, *arguments: Any) -> list[Any]:
        """Lowers a subgraph, which sees the values around the op."""


def _integer(x: Any) -> Any:
    return x if isinstance(x, Expr) else int(x)


def _only(elements: list[Any]) -> Any:
    require(len(elements) == 1, f"expected one number, got {len(elements)}")
    return elements[0]


_READERS: dict[str, Callable[[list[Any]], Any]] = {
    "bool": lambda elements: bool(_only(elements)),
    "int": lambda elements: exact(_integer(_only(elements))),
    "float": lambda elements: float(exact(_only(elements))),
    "Dim": lambda elements: _integer(_only(elements)),
    "Scalar": _only,
    "list[int]": lambda elements: [exact(_integer(each)) for each in elements],
    "list[float]": lambda elements: [float(exact(each)) for each in elements],
    "list[Dim]": lambda elements: [_integer(each) for each in elements],
}


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        positional = (each for each in self.parameters.values() if each.kind < each.KEYWORD_ONLY)
        return [each for each in positional if each.name != "call"]

    @cached_property
    def readers(self) -> dict[int, Callable[[list[Any]], Any]]:
        """By position, the inputs that are computed at compile time."""
        kinds = (str(each.annotation).removesuffix(" | None") for each in self.inputs)
        return {position: _READERS[kind] for position, kind in enumerate(kinds) if kind in _READERS}

    def takes(self, attribute: str) -> bool:
        passes_on = any(each.kind == each.VAR_KEYWORD for each in self.parameters.values())
        return passes_on or attribute in self.parameters

    def __call__(self, call: OperatorCall, attributes: Mapping[str, Any]) -> Any:
        arguments = list(call.operands)
        while arguments and arguments[-1] is None:
            arguments.pop()
        for position, (operand, parameter) in enumerate(zip(arguments, self.inputs)):
            if operand is None and parameter.default is not parameter.empty:
                arguments[position] = parameter.default
            elif operand is not None and position in self.readers:
                arguments[position] = self.readers[position](call.elements(operand))
        return self.function(*([call] if "call" in self.parameters else []), *arguments, **attributes)


LOWERINGS: dict[str, Lowering] = {}


def lowers(*ops: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(ops, Lowering(function)))
        return function

    return register


def lower_all(table: Mapping[str, Any]) -> None:
    for op, function in table.items():
        lowers(op)(function)


def compatible(*values: Value) -> tuple[Value, ...]:
    """The values, after requiring that their shapes broadcast."""
    broadcast_shape(*(each.shape for each in values))
    return values


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"{axis} is not an axis of a tensor of rank {rank}")
    return axis % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    require(len(set(found)) == len(found), f"{list(axes)} names an axis twice")
    return found


def choice(name: str, value: str, options: Sequence[str] | Mapping[str, Any]) -> str:
    require(value in options, f"{name} must be one of {', '.join(options)}, got {value!r}")
    return value


def along(x: Value, axis: int, rank: int) -> Value:
    """`x` with axes of size 1 after it, so that its first lines up with `axis` of a tensor of `rank`."""
    return x.reshape(x.shape + (1,) * (rank - axis - x.ndim)) if x.ndim else x
