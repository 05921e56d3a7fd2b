"""Writes a user's `@triton.jit` function as a module that stands alone, like a generated kernel.

One text then serves the compiler, its worker process, the interpreter and the cache's key, whether or not
`TRITON_INTERPRET` was set when the function was defined.
"""

from __future__ import annotations

import ast
import inspect
import math
import re
import textwrap
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction, JITFunction, _normalize_ty

from tritonexec.errors import GraphError, UnsupportedError

_SCALAR_TYPES = ("i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "fp32", "fp64")


@dataclass(frozen=True)
class KernelParameter:
    name: str
    is_constant: bool
    type: str | None  # Where an annotation gives a scalar's.
    default: Any  # Or `inspect.Parameter.empty`.


@dataclass(frozen=True)
class Bundle:
    name: str
    source: str
    parameters: tuple[KernelParameter, ...]


def bundle(kernel: Any) -> Bundle:
    if not isinstance(kernel, JITFunction | InterpretedFunction):
        is_wrapped = isinstance(kernel, triton.KernelInterface)
        advice = "; give its `.fn`, with one configuration as the op's arguments" if is_wrapped else ""
        raise GraphError(f"expected a @triton.jit function, got {type(kernel).__name__}{advice}")
    module = _Module()
    name = module.bind(kernel.fn.__name__, kernel)
    source = "\n\n\n".join(["\n".join(module.header), *module.functions]) + "\n"
    return Bundle(name, source, tuple(map(_parameter, inspect.signature(kernel.fn).parameters.values())))


def as_constant(value: Any) -> Any:
    """The form in which a `tl.constexpr` argument reaches a kernel."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if not isinstance(value, bool | int | float | str | tl.dtype | None):
        raise GraphError(f"a tl.constexpr must be a fixed number, a string, a dtype or None, not {value!r}")
    return value


def element_type(pointer: str) -> Any:
    return tl.str_to_ty(pointer, None).element_ty


def _parameter(parameter: inspect.Parameter) -> KernelParameter:
    annotation = "" if parameter.annotation is parameter.empty else _normalize_ty(parameter.annotation)
    scalar = annotation if annotation in _SCALAR_TYPES else None
    return KernelParameter(parameter.name, "constexpr" in annotation, scalar, parameter.default)


def _is_shared(module: str | None) -> bool:
    """Whether any process can import the module."""
    return (module or "").partition(".")[0] in ("triton", "math")


class _Module:
    def __init__(self) -> None:
        self.header = ["import triton"]
        self.functions: list[str] = []
        self._bound: dict[str, Any] = {"triton": triton}

    def bind(self, name: str, value: Any, taken: str = "") -> str:
        """Defines `value` under `name`, or under a longer one if that means something else here."""
        while self._bound.get(name, value) is not value or re.search(rf"\b{name}\b", taken):
            name += "_"
        if name not in self._bound:
            self._bound[name] = value
            self._define(name, value)
        return name

    def _define(self, name: str, value: Any) -> None:
        is_jit = isinstance(value, JITFunction | InterpretedFunction | ConstexprFunction)
        function = value.fn if is_jit else value
        if isinstance(value, ModuleType):
            self.header.append(f"import {value.__name__} as {name}")
        elif inspect.isroutine(function) or inspect.isclass(function):
            if _is_shared(function.__module__):
                self.header.append(f"from {function.__module__} import {function.__name__} as {name}")
            elif is_jit:
                decorator = "constexpr_function" if isinstance(value, ConstexprFunction) else "jit"
                self.functions.append(f"@triton.{decorator}\n{self._text(name, value)}")
            else:
                raise UnsupportedError(f"a custom kernel uses {name}, which is not a @triton.jit function")
        else:
            self.header.append(f"{name} = {_literal(name, value)}")

    def _text(self, name: str, jit: Any) -> str:
        try:
            text = textwrap.dedent(getattr(jit, "src", None) or inspect.getsource(jit.fn))
        except OSError:
            raise GraphError(f"the source of {name} cannot be read: define it in a file") from None
        text = text[re.search(r"^def\s", text, re.MULTILINE).start() :].rstrip()  # type: ignore[union-attr]
        tree: Any = ast.parse(text).body[0]
        before, tree.name = ast.dump(tree), name
        _Linker(self, jit.fn, text).visit(tree)
        return text if ast.dump(tree) == before else ast.unparse(tree)


class _Linker(ast.NodeTransformer):
    """Binds what a function refers to outside itself, reaching through the user's own modules."""

    def __init__(self, module: _Module, function: Any, text: str) -> None:
        self.module, self.text = module, text
        self.locals = function.__code__.co_varnames
        self.scope = function.__globals__ | inspect.getclosurevars(function).nonlocals

    def _link(self, node: ast.Name | ast.Attribute) -> ast.AST:
        first, *rest = ast.unparse(node).split(".")
        if first in self.locals or first not in self.scope or not all(map(str.isidentifier, rest)):
            return self.generic_visit(node)
        name, value = first, self.scope[first]
        while rest and isinstance(value, ModuleType) and not _is_shared(value.__name__):
            name, value = f"{name}_{rest[0]}", getattr(value, rest.pop(0))
        bound = self.module.bind(name, value)
        if bound != first:  # A new name must not clash with the function's own.
            bound = self.module.bind(bound, value, self.text)
        return ast.parse(".".join([bound, *rest]), mode="eval").body

    visit_Name = visit_Attribute = _link


def _literal(name: str, value: Any) -> str:
    if isinstance(value, tl.constexpr):
        return f"triton.language.constexpr({_literal(name, value.value)})"
    if isinstance(value, tuple):
        return f"({''.join(f'{_literal(name, each)}, ' for each in value)})"
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if type(value) in (bool, int, str, type(None), tl.dtype):
        return repr(value)
    raise UnsupportedError(f"a custom kernel uses the global {name}, a {type(value).__name__}; pass it in")
