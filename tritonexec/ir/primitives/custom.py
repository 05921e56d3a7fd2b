"""A call of a user's own kernel, with its rules applied: plain data, in terms of the graph's sizes."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from tritonexec.ir.graph import Graph, Origin
from tritonexec.ir.primitives.checks import require, static
from tritonexec.ir.primitives.opaque import Opaque
from tritonexec.ir.symbolic.algebra import known_multiple
from tritonexec.ir.symbolic.expr import Dim, lower, upper
from tritonexec.ir.types import TensorType
from tritonexec.plan import ALIGNMENT, Buffer, Code, Launch, Parameter

Attributes = tuple[tuple[str, Any], ...]

INTEGER = "int"  # The type of a parameter that is as wide as its value needs.


@dataclass(frozen=True)
class Pointer:
    position: int  # Among the operands, followed by the results.


@dataclass(frozen=True)
class Custom(Opaque):
    name: str
    attributes: Attributes  # The call's keywords. With the name, they are all that a file holds.
    operands: tuple[TensorType, ...] = field(repr=False)
    results: tuple[TensorType, ...] = field(repr=False)
    code: Code = field(repr=False)
    arguments: tuple[Pointer | Dim | float, ...] = field(repr=False)
    grid: tuple[Dim, Dim, Dim] = field(repr=False)
    definition: str = field(repr=False)  # Tells apart the ops that have one name.
    spelling: str = field(repr=False)  # Of the arguments, since 1 == 1.0 and 0.0 == -0.0.

    takes_pointers: ClassVar[bool] = True

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(operands == self.operands, f"{self.name} was set up for operands of other types")
        return self.results

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return self.interpret(*operands)[self.result]

    def interpret(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        from tritonexec.backends.interpreter import interpret

        # Copies, which are dense and aligned, and which a faulty kernel can spoil without harm.
        tensors = [_empty(kind).copy_(x.detach()) for kind, x in zip(self.operands, operands)]
        tensors += map(_empty, self.results)
        flat = [tensor.view(-1) for tensor in tensors]
        interpret(self._code([True] * len(flat)), static(self.grid), self.arguments_on(flat))
        return tensors[len(operands) :]

    def step(self, operands: Any, results: Any, device: str, origins: tuple[Origin, ...]) -> Launch:
        buffers: list[Buffer] = [*operands, *results]
        return Launch(
            device=device,
            reads=operands,
            writes=results,
            origins=origins,
            code=self._code([buffer.aligned for buffer in buffers]),
            arguments=self.arguments_on(buffers),
            grid=self.grid,
            bytes_moved=sum(buffer.type.nbytes for buffer in buffers),
        )

    def arguments_on(self, memory: list[Any]) -> tuple[Any, ...]:
        return tuple(memory[each.position] if isinstance(each, Pointer) else each for each in self.arguments)

    def _code(self, aligned: list[bool]) -> Code:
        """With the promises and the widths that hold for these buffers and this range of sizes."""

        def refined(parameter: Parameter, argument: Any) -> Parameter:
            if isinstance(argument, Pointer):
                return dataclasses.replace(parameter, divisible=aligned[argument.position])
            if parameter.type != INTEGER:
                return parameter
            is_narrow = lower(argument) >= -(2**31) and upper(argument) < 2**31
            is_divisible = known_multiple(argument) % ALIGNMENT == 0
            return Parameter(parameter.name, "i32" if is_narrow else "i64", is_divisible)

        parameters = tuple(map(refined, self.code.parameters, self.arguments))
        return dataclasses.replace(self.code, parameters=parameters)


@dataclass(frozen=True)
class RecordedOp:
    """Stands in for a custom op in a pickle, where its rules cannot go. It knows one graph's calls."""

    calls: tuple[Custom, ...]

    def primitive(self, operands: tuple[TensorType, ...], attributes: Attributes) -> Custom:
        wanted = operands, repr(attributes)
        return next(call for call in self.calls if (call.operands, repr(call.attributes)) == wanted)


def custom_calls(graph: Graph) -> dict[str, RecordedOp]:
    """The graph's custom ops by name, which is how a file refers to them."""
    calls: dict[str, dict[Custom, None]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Custom):
            calls.setdefault(node.op.name, {})[dataclasses.replace(node.op, result=0)] = None
    for name, each in calls.items():
        is_one_op = len({call.definition for call in each}) == 1
        require(is_one_op, f"two custom ops are named {name!r}: to save the graph, give each its own `name`")
    return {name: RecordedOp(tuple(each)) for name, each in calls.items()}


def custom_digest(graph: Graph) -> str:
    """Changes with whatever a plan takes from the graph's custom ops."""
    ops = (node.op for node in graph.nodes if isinstance(node.op, Custom))
    calls = sorted({repr((op.name, op.attributes, op.results, op.code, op.arguments, op.grid)) for op in ops})
    return hashlib.sha256(repr(calls).encode()).hexdigest()


def _empty(kind: TensorType) -> torch.Tensor:
    return torch.empty(static(kind.shape), dtype=kind.dtype, device="cpu")
