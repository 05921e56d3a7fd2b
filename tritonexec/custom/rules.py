"""Applies a custom op's rules to the types of one call's inputs, which gives the launch to make."""

from __future__ import annotations

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy
import torch

from tritonexec.custom.call import INTEGER, KernelCall, TensorArgument
from tritonexec.errors import Error, GraphError
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.custom import Attributes
from tritonexec.ir.symbolic.expr import Dim, Expr, lower, upper
from tritonexec.ir.types import TensorType, dtype_name
from tritonexec.plan import Code, Parameter, pointer_type

if TYPE_CHECKING:
    from tritonexec.backends.triton.bundling import Bundle, KernelParameter

MAX_GRID = (2**31 - 1, 65535, 65535)


@dataclass(frozen=True, repr=False)
class TensorSpec:
    """What a rule sees of a tensor. A dynamic size supports `+ - * // %`, but has no value."""

    shape: tuple[Any, ...]
    dtype: torch.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Any:
        return math.prod(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))
        return strides if dim is None else strides[dim]

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)}"


@dataclass(frozen=True)
class Rules:
    kernel: Bundle
    outputs: Callable[..., Any]
    grid: Any
    arguments: Any
    num_warps: int
    num_stages: int

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.kernel.source.encode()).hexdigest()[:12]

    def results(self, inputs: Sequence[Any], attributes: Attributes) -> list[TensorSpec]:
        answer = _call_rule("outputs", self.outputs, _specs(inputs), _keywords_for(self.outputs, attributes))
        several = isinstance(answer, list | tuple) and answer and not isinstance(answer[-1], torch.dtype)
        return [_as_spec(each) for each in (answer if several else [answer])]

    def apply(
        self, name: str, key: str, operands: tuple[TensorType, ...], attributes: Attributes
    ) -> KernelCall:
        require(operands, "a custom op needs an input")
        results = self.results(operands, attributes)
        tensors, scalars = [*_specs(operands), *results], self._scalars(operands, attributes)
        pointers = self._pointers(scalars, len(operands), len(results))
        parameters, arguments, constants = [], [], {}
        for each in self.kernel.parameters:
            value = scalars.get(each.name)
            if each.name in pointers:
                position = pointers.index(each.name)
                parameters.append(Parameter(each.name, pointer_type(tensors[position].dtype)))
                arguments.append(TensorArgument(position))
            elif each.is_constant or value is None:
                constants[each.name] = _constant(each.name, value)
            else:
                parameters.append(Parameter(each.name, _scalar_type(each, value)))
                arguments.append(value)
        # Equal codes compile once, and 1 == 1.0 == True in Python, so the source spells out the constants.
        source = f"{self.kernel.source}# With {constants!r}\n"
        settings = (tuple(constants.items()), self.num_warps, self.num_stages)
        return KernelCall(
            name=name,
            attributes=attributes,
            operands=operands,
            results=tuple(TensorType(each.shape, each.dtype) for each in results),
            code=Code(self.kernel.name, source, tuple(parameters), *settings),
            arguments=tuple(arguments),
            grid=self._grid(scalars | dict(zip(pointers, tensors))),
            definition=key,
            spelling=repr(arguments),
        )

    def _scalars(self, inputs: Sequence[Any], attributes: Attributes) -> dict[str, Any]:
        """The call's keywords override the `arguments` rule, which overrides the kernel's defaults."""
        names = [each.name for each in self.kernel.parameters]
        taken = _keywords_for(self.arguments, attributes)
        answer = _call_rule("arguments", self.arguments, _specs(inputs), taken)
        require(isinstance(answer, Mapping), f"the arguments rule must give a dict, got {answer!r}")
        if unknown := [key for key in answer if key not in names]:
            raise GraphError(f"the kernel has no parameter {unknown[0]!r}: it takes {', '.join(names)}")
        known = {*names, *taken, *_keywords_for(self.outputs, attributes)}
        if unknown := [key for key, _ in attributes if key not in known]:
            raise GraphError(f"neither the kernel nor its rules take the keyword {unknown[0]!r}")
        defaults = {
            p.name: p.default for p in self.kernel.parameters if p.default is not inspect.Parameter.empty
        }
        given = {key: value for key, value in attributes if key in names}
        values = defaults | given | dict(answer) | {key: given[key] for key in given if key not in taken}
        return {key: x.item() if isinstance(x, numpy.generic) else x for key, x in values.items()}

    def _pointers(self, scalars: Mapping[str, Any], inputs: int, outputs: int) -> list[str]:
        free = [each for each in self.kernel.parameters if each.name not in scalars]
        if missing := [each.name for each in free if each.is_constant or each.type]:
            raise GraphError(f"the kernel's parameter {missing[0]!r} has no value")
        names = [each.name for each in free]
        require(
            len(names) == inputs + outputs,
            f"there are {inputs} inputs and {outputs} outputs, but the kernel's parameters that have "
            f"no value in `arguments` are {names}",
        )
        return names

    def _grid(self, arguments: dict[str, Any]) -> tuple[Dim, Dim, Dim]:
        grid = _call_rule("grid", self.grid, [arguments], {})
        is_grid = isinstance(grid, list | tuple) and 1 <= len(grid) <= 3
        require(
            is_grid and all(map(_is_size, grid)), f"a grid is a tuple of one to three sizes, got {grid!r}"
        )
        x, y, z = (*grid, 1, 1)[:3]
        fits = all(lower(size) <= limit for size, limit in zip(grid, MAX_GRID))
        require(fits, f"the grid {grid} is above a GPU's limit of {MAX_GRID}")
        return x, y, z


def _specs(tensors: Sequence[Any]) -> list[TensorSpec]:
    return [TensorSpec(tuple(each.shape), each.dtype) for each in tensors]


def _is_size(value: Any) -> bool:
    return isinstance(value, Dim) and upper(value) >= 0


def _keywords_for(rule: Any, attributes: Attributes) -> dict[str, Any]:
    """The call's keywords that `rule` has a parameter for."""
    parameters = inspect.signature(rule).parameters if callable(rule) else {}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {key: value for key, value in attributes if takes_all or key in parameters}


def _call_rule(what: str, rule: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    try:
        return rule(*arguments, **keywords) if callable(rule) else rule
    except (Error, MemoryError):
        raise
    except Exception as error:
        is_dynamic = any(kind in str(error) for kind in ("Symbol", "'Sum'", "'FloorDiv'", "'Mod'"))
        advice = "; a dynamic size has only + - * // and %" if is_dynamic else ""
        raise GraphError(f"the {what} rule raised {type(error).__name__}: {error}{advice}") from error


def _as_spec(answer: Any) -> TensorSpec:
    match answer:
        case TensorSpec():
            return answer
        case [list() | tuple() as shape, torch.dtype() as dtype]:
            return TensorSpec(tuple(shape), dtype)
    raise GraphError(f"the outputs rule must give an input, a (shape, dtype) pair or a list, got {answer!r}")


def _constant(name: str, value: Any) -> Any:
    from tritonexec.backends.triton.bundling import as_constant, element_type

    require(not isinstance(value, Expr), f"the tl.constexpr {name} cannot be the dynamic size {value}")
    return element_type(pointer_type(value)) if isinstance(value, torch.dtype) else as_constant(value)


def _scalar_type(parameter: KernelParameter, value: Any) -> str:
    name, declared = parameter.name, parameter.type
    require(isinstance(value, Dim | float), f"{name} is not a tl.constexpr, so it cannot be {value!r}")
    if declared is None:
        require(not isinstance(value, int) or -(2**63) <= value < 2**63, f"{name} does not fit in 64 bits")
        return "i1" if isinstance(value, bool) else "fp32" if isinstance(value, float) else INTEGER
    if not declared.startswith("fp"):
        limits = numpy.iinfo(f"{declared[0]}{int(declared[1:]) // 8}")
        fits = not isinstance(value, float) and limits.min <= lower(value) <= limits.max
        require(fits, f"{name} is declared {declared}, so it cannot be {value!r}")
    return declared
