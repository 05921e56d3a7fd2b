"""Turns a kernel's source into plain Python, in which statements mean what they mean to the compiler."""

from __future__ import annotations
import __future__

import ast
import hashlib
import inspect
import linecache
import textwrap
import weakref
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import triton.language as tl

from tritonexec.backends.interpreter.language import SEMANTIC, loop

SOURCE_PREFIX = "<tritonexec kernel "


def load_kernel(source: str, name: str) -> Callable[..., Any]:
    """Call it while the language is patched, so that the module's imports get the patched names."""
    filename = f"{SOURCE_PREFIX}{hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    kernel = _execute(ast.parse(source, filename), filename, {})[name]
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    weakref.finalize(kernel, linecache.cache.pop, filename, None)
    return kernel


def call_library_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls one of Triton's own `@jit` functions, such as `tl.sum`."""
    return _rewritten(function.fn)(*args, **kwargs)


@cache
def _rewritten(function: Any) -> Callable[..., Any]:
    lines, first = inspect.getsourcelines(function)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    return _execute(tree, function.__code__.co_filename, function.__globals__)[function.__name__]


def _execute(tree: ast.Module, filename: str, names: dict[str, Any]) -> dict[str, Any]:
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            is_kernel = any("jit" in ast.unparse(decorator) for decorator in statement.decorator_list)
            statement.decorator_list = []
            if is_kernel:
                _Rewriter().visit(statement)
    namespace = {**_SUPPORT, **names}
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.fix_missing_locations(tree), filename, "exec", flags, dont_inherit=True), namespace)
    return namespace


def _call(helper: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
    return ast.copy_location(
        ast.Call(ast.Name(helper.__name__, ast.Load()), list(arguments), []), arguments[0]
    )


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call(_unpacked if isinstance(node.targets[0], ast.Tuple) else _assigned, node.value)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range":
            node.iter.func = ast.Name("_kernel_range", ast.Load())
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_arguments = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.copy_location(ast.Lambda(no_arguments, value), value) for value in node.values]
        return _call(_conjunction if isinstance(node.op, ast.And) else _disjunction, *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(_negation, node.operand) if isinstance(node.op, ast.Not) else node

    def _visit_branch(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _call(_truth, node.test)
        return node

    visit_If = visit_IfExp = visit_While = _visit_branch


def _assigned(value: Any) -> Any:
    return SEMANTIC.to_tensor(value, False)


def _unpacked(values: Any) -> list[Any]:
    return [_assigned(value) for value in values]


def _truth(condition: Any) -> bool:
    if isinstance(condition, tl.condition):
        condition = condition.condition
    if not isinstance(condition, tl.tensor):
        return bool(condition)
    if condition.handle.data.size > 1:
        raise TypeError("a branch cannot depend on a whole block: use tl.where")
    return bool(condition.handle.data.item())


def _negation(value: Any) -> Any:
    return SEMANTIC.not_(value) if isinstance(value, tl.tensor) else not value


def _logic(operands: tuple[Callable[[], Any], ...], decisive: bool, combine: Callable[..., Any]) -> Any:
    """Constants cut the evaluation short; tensors are combined lane by lane."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == decisive:
            return value
    return reduce(combine, tensors) if tensors else value


def _conjunction(*operands: Callable[[], Any]) -> Any:
    return _logic(operands, False, SEMANTIC.logical_and)


def _disjunction(*operands: Callable[[], Any]) -> Any:
    return _logic(operands, True, SEMANTIC.logical_or)


def _extreme(on_constants: Callable[..., Any], on_tensors: str, *values: Any) -> Any:
    if any(isinstance(value, tl.tensor) for value in values):
        return reduce(getattr(tl, on_tensors), values)
    return on_constants(*values)


_HELPERS = (_assigned, _unpacked, _truth, _negation, _conjunction, _disjunction)
_SUPPORT: dict[str, Any] = {
    **{helper.__name__: helper for helper in _HELPERS},
    "_kernel_range": loop,
    "min": partial(_extreme, min, "minimum"),
    "max": partial(_extreme, max, "maximum"),
}
