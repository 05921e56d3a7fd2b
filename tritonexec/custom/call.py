"""A call of a user's own kernel, with its rules applied: plain data, in terms of the graph's sizes."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from tritonexec.ir.graph import Graph, Origin
from tritonexec.ir.primitives.checks import static
from tritonexec.ir.primitives.custom import Custom
from tritonexec.ir.symbolic.algebra import known_multiple
from tritonexec.ir.symbolic.expr import Dim, lower, upper
from tritonexec.ir.types import TensorType
from tritonexec.plan import ALIGNMENT, Buffer, Code, Launch, Parameter

INTEGER = "int"  # A parameter that becomes `i32` or `i64` once its range is known.


@dataclass(frozen=True)
class TensorArgument:
    position: int  # In the list of the operands and then the results.


@dataclass(frozen=True)
class KernelCall(Custom):
    code: Code = field(repr=False)
    arguments: tuple[TensorArgument | Dim | float, ...] = field(repr=False)
    grid: tuple[Dim, Dim, Dim] = field(repr=False)
    spelling: str = field(repr=False)  # The arguments as text, since 1 == 1.0 and 0.0 == -0.0.

    def evaluate(self, *operands: torch.Tensor) -> torch.Tensor:
        return self.interpret(*operands)[self.result]

    def interpret(self, *operands: torch.Tensor) -> list[torch.Tensor]:
        from tritonexec.backends.interpreter import interpret

        # The kernel gets copies: they are dense and aligned, and a faulty kernel cannot harm the originals.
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
        return tuple(
            memory[each.position] if isinstance(each, TensorArgument) else each for each in self.arguments
        )

    def _code(self, aligned: list[bool]) -> Code:
        """The code, with the alignments and integer widths that hold for these buffers and sizes."""

        def refined(parameter: Parameter, argument: Any) -> Parameter:
            if isinstance(argument, TensorArgument):
                return dataclasses.replace(parameter, divisible=aligned[argument.position])
            if parameter.type != INTEGER:
                return parameter
            is_narrow = lower(argument) >= -(2**31) and upper(argument) < 2**31
            is_divisible = known_multiple(argument) % ALIGNMENT == 0
            return Parameter(parameter.name, "i32" if is_narrow else "i64", is_divisible)

        parameters = tuple(map(refined, self.code.parameters, self.arguments))
        return dataclasses.replace(self.code, parameters=parameters)


def custom_digest(graph: Graph) -> str:
    """Changes with whatever a plan takes from the graph's custom ops."""
    ops = (node.op for node in graph.nodes if isinstance(node.op, KernelCall))
    calls = sorted({repr((op.name, op.attributes, op.results, op.code, op.arguments, op.grid)) for op in ops})
    return hashlib.sha256(repr(calls).encode()).hexdigest()


def _empty(kind: TensorType) -> torch.Tensor:
    return torch.empty(static(kind.shape), dtype=kind.dtype, device="cpu")
