"""The table of lowerings: functions that write an ONNX op in terms of the builder's ops.

A lowering's signature is its whole declaration. Positional parameters are the op's inputs, and keyword
parameters its attributes; one that is both was an attribute in an older opset. An input that is
annotated as a number or a list is computed at compile time, or for a `Dim` perhaps measured in each
run. A first parameter `call` gets the context.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, Protocol, TypeAlias, TypeVar

from tritonexec.builder import GraphBuilder, Value
from tritonexec.builder.measuring import measure
from tritonexec.frontends.onnx.model import Body
from tritonexec.frontends.onnx.open_sizes import NeedsSizes, broadcast_shape, exact, fitted, measured
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Dim, Expr

F = TypeVar("F", bound=Callable[..., Any])

MAX_STEPS = 2048  # Of a loop or a scan that is unrolled.

# A number or a size, or else the value of rank 0 that computes it.
Bound: TypeAlias = Dim | Value
Number: TypeAlias = Dim | float | Value

USE_BODY = object()  # A lowering returns this to use ONNX's function body for a rare form of its op.


class OperatorCall(Protocol):
    g: GraphBuilder
    opset: int
    operands: Sequence[Any]
    outputs: Sequence[str]

    def wants(self, output: int) -> bool: ...

    def elements(self, value: Value) -> list[Any]:
        """The numbers and sizes in `value`. Raises `NeedsValues` if they come from the graph's inputs."""

    def partly(self, value: Value, specialise: bool = True) -> list[Any]:
        """The same, with a value of rank 0 for each that a run must compute.

        With `specialise`, one that is only a small input rearranged still raises `NeedsValues`.
        """

    def is_decidable(self, condition: Value) -> bool:
        """Whether the host can compute it before a run: from sizes, and from inputs of one element."""

    def decide(self, condition: Value) -> bool:
        """Its value in the calls that this graph will be for."""

    def run(self, body: Body, *arguments: Any, assuming: Mapping[Any, Dim] | None = None) -> list[Any]:
        """Lowers a subgraph, which sees the values around the op, with some of their symbols replaced."""


def _integer(x: Any) -> Any:
    return x if isinstance(x, Expr | Value) else int(x)


def _size(x: Any) -> Dim:
    return measure(x) if isinstance(x, Value) else _integer(x)


def _of_integers(x: Value) -> Value:
    require(not x.dtype.is_floating_point or x.numel() == 0, f"{x.node.type} is not a list of sizes")
    return x


def _only(elements: list[Any]) -> Any:
    require(len(elements) == 1, f"expected one number, got {len(elements)}")
    return elements[0]


Reader = Callable[[OperatorCall, Value], Any]

_READERS: dict[str, Reader] = {
    "bool": lambda call, x: bool(_only(call.elements(x))),
    "int": lambda call, x: exact(_integer(_only(call.elements(x)))),
    "float": lambda call, x: float(exact(_only(call.elements(x)))),
    "Dim": lambda call, x: _size(_only(call.partly(x))),
    "Number": lambda call, x: _only(call.partly(x, specialise=False)),
    "list[int]": lambda call, x: [exact(_integer(each)) for each in call.elements(x)],
    "list[float]": lambda call, x: [float(exact(each)) for each in call.elements(x)],
    "list[Dim]": lambda call, x: [_size(each) for each in call.partly(_of_integers(x))],
    "list[Bound]": lambda call, x: [_integer(each) for each in call.partly(x)],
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
    def readers(self) -> dict[int, Reader]:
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
                arguments[position] = self.readers[position](call, operand)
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
    try:
        broadcast_shape(*(each.shape for each in values))
    except NeedsSizes as need:
        if not measured(*need.args):
            raise
        columns = zip_longest(*(each.shape[::-1] for each in values), fillvalue=1)
        common = [next((size for size in column if size != 1), 1) for column in columns]
        shapes = ([1 if size == 1 else wanted for size, wanted in zip(x.shape[::-1], common)] for x in values)
        return tuple(fitted(x, tuple(shape[::-1])) for x, shape in zip(values, shapes))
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
