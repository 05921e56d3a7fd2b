"""Turns a hand-written Triton kernel into an op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch

from tritonexec.builder import GraphBuilder, Value
from tritonexec.custom import torch_operator
from tritonexec.custom.call import KernelCall
from tritonexec.custom.rules import Rules
from tritonexec.errors import BindingError, GraphError
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.custom import Attributes
from tritonexec.ir.symbolic.expr import Expr
from tritonexec.ir.types import TensorType

MAX_WARPS = 32


def custom_op(
    kernel: Any,
    *,
    outputs: Callable[..., Any],
    grid: Callable[[dict[str, Any]], Sequence[Any]] | Sequence[int],
    arguments: Callable[..., Mapping[str, Any]] | Mapping[str, Any] | None = None,
    name: str | None = None,
    num_warps: int = 4,
    num_stages: int = 3,
) -> CustomOp:
    """Makes an op of a `@triton.jit` kernel, to call on a builder's values or on torch tensors.

    The op is called with its inputs, and any keywords. The kernel's parameters that no argument names get
    pointers to the inputs and then to the outputs, all dense and row-major. It must write every element of
    its outputs, and nothing else.

    Args:
        outputs: The shape rule. It takes the inputs' descriptions (`shape`, `dtype`, `ndim`, `numel()`,
            `size(dim)`, `stride(dim)`) and the keywords that it names. It returns one of those descriptions
            or a `(shape, dtype)` pair, or a list of them for several outputs.
        grid: As in Triton: up to three sizes, or a function from the kernel's arguments by name to them.
        arguments: The kernel's scalars and `tl.constexpr`s by name, or a rule like `outputs` that returns
            them. A keyword of the call goes to the kernel's parameter of that name, unless the rule takes it.
        name: How files and profiles refer to the op. The default is the kernel's.
    """
    from tritonexec.backends.triton.bundling import bundle

    module = bundle(kernel)
    name = module.name if name is None else name
    require(isinstance(name, str) and name, f"{name!r} cannot name an op: give a string")
    require(callable(outputs), f"outputs must be a function of the op's inputs, got {outputs!r}")
    is_count = type(num_warps) is int and 1 <= num_warps <= MAX_WARPS and num_warps.bit_count() == 1
    require(is_count, f"num_warps must be a power of two up to {MAX_WARPS}, got {num_warps!r}")
    require(type(num_stages) is int and num_stages >= 1, f"num_stages cannot be {num_stages!r}")
    return CustomOp(name, kernel, Rules(module, outputs, grid, arguments or {}, num_warps, num_stages))


class CustomOp:
    """What `custom_op` returns. Like a torch function, it gives one tensor, or a tuple of several."""

    def __init__(self, name: str, kernel: Any, rules: Rules) -> None:
        self.name, self.kernel, self._rules = name, kernel, rules
        self._key = torch_operator.register(self, f"{name}-{rules.digest}")

    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any:
        g = next((each.builder for each in inputs if isinstance(each, Value)), None)
        if g is not None:
            results: Sequence[Any] = self._emit(g, inputs, keywords)
        elif inputs and all(isinstance(each, torch.Tensor) for each in inputs):
            results = torch_operator.call(self._key, inputs, _attributes(keywords))
        else:
            kinds = [type(each).__name__ for each in inputs]
            raise GraphError(f"{self.name} takes one or more tensors, and all else by keyword, got {kinds}")
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<custom op {self.name}>"

    def primitive(self, operands: tuple[TensorType, ...], attributes: Attributes) -> KernelCall:
        return self._rules.apply(self.name, self._key, operands, attributes)

    def _emit(self, g: GraphBuilder, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Value]:
        with g.origin(self.name):
            values = [g.constant(x) if isinstance(x, torch.Tensor | numpy.ndarray) else x for x in inputs]
            require(all(isinstance(x, Value) for x in values), "all but tensors must be passed by keyword")
            op = self.primitive(tuple(x.node.type for x in values), _attributes(keywords))
            return [g.emit(dataclasses.replace(op, result=at), *values) for at in range(len(op.results))]

    def _allocate(self, inputs: Sequence[torch.Tensor], attributes: Attributes) -> list[torch.Tensor]:
        """Empty outputs. While torch traces, their sizes may be symbolic."""
        return [inputs[0].new_empty(x.shape, dtype=x.dtype) for x in self._rules.results(inputs, attributes)]

    def _run(self, inputs: Sequence[torch.Tensor], attributes: Attributes) -> list[torch.Tensor]:
        """A call outside any graph: on the CPU in the interpreter, and on a GPU through Triton's launcher."""
        if len(devices := {str(x.device) for x in inputs}) > 1:
            raise BindingError(f"the inputs of {self.name} lie on several devices: {sorted(devices)}")
        op = self.primitive(tuple(TensorType(tuple(x.shape), x.dtype) for x in inputs), attributes)
        if not inputs[0].is_cuda:
            return [x.to(inputs[0].device) for x in op.interpret(*inputs)]
        results = self._allocate(inputs, attributes)
        values = op.arguments_on([*(x.contiguous() for x in inputs), *results])
        named = {each.name: x for each, x in zip(op.code.parameters, values)} | dict(op.code.constants)
        with torch.cuda.device(inputs[0].device):
            self.kernel[op.grid](**named, num_warps=op.code.num_warps, num_stages=op.code.num_stages)
        return results


def _attributes(keywords: dict[str, Any]) -> Attributes:
    return tuple((key, _plain(key, keywords[key])) for key in sorted(keywords))


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_plain(key, each) for each in value)
    if isinstance(value, numpy.generic):
        return value.item()
    if value is None or isinstance(value, (int, float, str, torch.dtype, Expr, torch.SymInt)):
        return value
    raise GraphError(
        f"the keyword {key!r} is a {type(value).__name__}, but must be a number, a size, a string, "
        "a torch dtype, None, or a sequence of those; tensors are passed by position"
    )
