"""Finds the inputs whose layout a source may depend on, though a graph's values have no strides.

A source can see a layout in two ways. It can ask, as with `is_contiguous` or `as_strided`. Or it can write to
one side of an op such as `reshape`, which gives a view for some layouts and a copy for others, and then use
the other side.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import traceback as fx_traceback

from tritonexec.frontends.torch import table
from tritonexec.frontends.torch.contiguity import Condition, stays_a_copy, stays_non_contiguous
from tritonexec.frontends.torch.decomposition import leaves, name_of
from tritonexec.utils.compat import FakeTensor, OpOverload, schema_of

_MARK = "tritonexec.layout"
_QUESTIONS = ("is_contiguous", "stride", "dim_order", "storage_offset")
_RESHAPES = ("reshape", "reshape_as", "flatten", "ravel")
_ALWAYS_CONTIGUOUS = ("addmm", "bmm", "embedding", "linear", "matmul", "mm")  # For operands in any layout.


def _marking(name: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Calls a method that would leave no node in the trace, and leaves one that does nothing."""
    result = getattr(tensor, name)(*args, **kwargs)
    is_traced = type(torch.func.debug_unwrap(tensor)) is FakeTensor  # `vmap` wraps its rows.
    if is_traced and (name in _QUESTIONS or result is tensor):
        with fx_traceback.preserve_node_meta(), fx_traceback.annotate({_MARK: (name, kwargs)}):
            torch.ops.aten._assert_tensor_metadata.default(tensor)
    return result


# What a trace calls in place of these methods.
WATCHED: dict[Any, Callable[..., Any]] = {
    getattr(torch.Tensor, name): functools.partial(_marking, name) for name in (*_QUESTIONS, "contiguous")
}


@dataclass
class Suspicion:
    cause: str  # The first op or method through which the source may see the input's layout.
    reads_offset: bool = False
    operands: list[torch.Tensor] = field(default_factory=list)  # The fake tensors whose layouts it may see.


@dataclass
class Findings:
    suspects: dict[int, Suspicion] = field(default_factory=dict)  # By position among the tensor inputs.
    guards: list[Condition] = field(
        default_factory=list
    )  # At other sizes, the source would see other layouts.


def examine(program: ExportedProgram) -> Findings:
    sources, count = [], 0
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs):
        is_input = spec.kind == InputKind.USER_INPUT and torch.is_tensor(node.meta.get("val"))
        sources.append(_Memory(frozenset([count] if is_input else ())))
        count += is_input
    analysis = _Analysis()
    results = analysis.walk(program.graph_module, sources)
    for memory in leaves((sources, results), _Memory):  # The caller sees these after the run.
        memory.use()
    return analysis.finish()


@dataclass(eq=False)
class _Memory:
    """A tensor, with all that are sure to be views of it."""

    follows: frozenset[int]  # The inputs whose strides decide its own.
    parent: _Memory | None = None  # The memory of which it is a view in some layouts.
    uses: list[tuple[_Memory, bool]] = field(default_factory=list)  # Its family's, and whether each writes.

    def use(self, writes: bool = False) -> None:
        self.uses.append((self, writes))

    def is_within(self, other: _Memory) -> bool:
        memory: _Memory | None = self
        while memory is not None and memory is not other:
            memory = memory.parent
        return memory is other


@dataclass(frozen=True)
class _Fork:
    """An op that gives a view for some layouts, and a copy for others."""

    cause: str
    node: fx.Node
    memory_format: torch.memory_format | None
    result: _Memory
    start: int  # How many of `result.uses` came before it.
    is_operand: bool  # It returned its very operand, so the trace does not show which of the two an op uses.

    def matters(self) -> bool:
        written: set[bool] = set()
        for memory, writes in itertools.dropwhile(lambda use: not use[1], self.result.uses[self.start :]):
            side = memory.is_within(self.result)
            if (writes and self.is_operand) or (not side) in written:
                return True
            if writes:
                written.add(side)
        return False


class _Analysis:
    def __init__(self) -> None:
        self._found = Findings()
        self._forks: list[_Fork] = []

    def walk(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), operands))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.get)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(module)
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]] if isinstance(args[0], list | tuple) else args[0]
            elif isinstance(node.target, OpOverload):
                values[node] = self._op(node, node.target, args, kwargs)
            elif node.op != "placeholder":
                values[node] = self._other(args)

    def finish(self) -> Findings:
        for fork in filter(_Fork.matters, self._forks):
            self._suspect(fork.result.follows, fork.cause, fork.node)
            operand = _operand_of(fork.node)
            if fork.cause in _RESHAPES:
                self._found.guards += stays_a_copy(operand, fork.node.meta["val"])
            else:
                self._found.guards += stays_non_contiguous(operand, fork.memory_format)
        return self._found

    def _suspect(self, inputs: frozenset[int], cause: str, node: fx.Node, reads_offset: bool = False) -> None:
        for position in inputs:
            suspicion = self._found.suspects.setdefault(position, Suspicion(cause))
            suspicion.reads_offset |= reads_offset
            suspicion.operands.append(_operand_of(node))

    def _op(self, node: fx.Node, op: OpOverload, args: Any, kwargs: Any) -> _Memory | None:
        name, options = node.meta.get("custom", {}).get(_MARK) or (name_of(op), kwargs)
        schema = schema_of(op)
        given = dict(zip((each.name for each in schema.arguments), args)) | options
        memory_format = given.get("memory_format")
        operands = list(leaves((args, kwargs), _Memory))
        written = list(leaves([given.get(x.name) for x in schema.arguments if x.is_write], _Memory))
        if not operands:
            return _Memory(frozenset())
        first = operands[0]
        if name in _QUESTIONS or "as_strided" in name:
            reads_offset = name == "storage_offset" or given.get("storage_offset") is not None
            self._suspect(first.follows, name, node, reads_offset)
        if name == "is_contiguous":
            self._found.guards += stays_non_contiguous(_operand_of(node), memory_format)
        if _may_copy(name, memory_format):
            result = _Memory(first.follows, first, first.uses)
            self._forks.append(
                _Fork(name, node, memory_format, result, len(first.uses), _may_return_operand(name, node))
            )
            first.use()
            return result
        if name.startswith(("sym_", "_assert_tensor_metadata")):
            return None
        for memory in operands:
            memory.use()
        for memory in written:
            memory.use(writes=True)
        if written or _is_view(op, node):
            return (written or operands)[0]
        return _Memory(frozenset() if name in _ALWAYS_CONTIGUOUS else _followed_by(operands))

    def _other(self, args: Any) -> Any:
        """A higher-order op, a way into or out of `vmap`, or arithmetic on sizes."""
        at = next((at for at, each in enumerate(args) if isinstance(each, fx.GraphModule)), None)
        bodies, operands = list(leaves(args, fx.GraphModule)), list(leaves(args, _Memory))
        if at is None:
            return operands[0] if operands else None
        if len(bodies) == 1:  # It only sets a mode around its body.
            return self.walk(bodies[0], args[at + 1 :])
        for memory in operands:
            memory.use()
        for body in bodies:
            self.walk(
                body, [_Memory(_followed_by(operands)) for _ in body.graph.find_nodes(op="placeholder")]
            )
        return _Memory(_followed_by(operands))


def _followed_by(operands: Sequence[_Memory]) -> frozenset[int]:
    return frozenset().union(*(each.follows for each in operands))


def _operand_of(node: fx.Node) -> torch.Tensor:
    return node.all_input_nodes[0].meta["val"]


def _may_copy(name: str, memory_format: torch.memory_format | None) -> bool:
    asks_for_format = memory_format not in (None, torch.preserve_format)
    return name == "contiguous" or name in _RESHAPES or (name == "to" and asks_for_format)


def _may_return_operand(name: str, node: fx.Node) -> bool:
    result, operand = node.meta.get("val"), _operand_of(node)
    if name in ("contiguous", "to"):
        return result is None or list(map(str, result.stride())) == list(map(str, operand.stride()))
    return False


def _is_view(op: OpOverload, node: fx.Node) -> bool:
    """Whether the result may lie in its first operand's memory. Some ops that do, do not declare it."""
    if (name := name_of(op)) in ("to", "type_as"):
        return node.meta["val"].dtype == _operand_of(node).dtype
    declared = any(each.alias_info is not None for each in schema_of(op).returns)
    return declared or name in table.SOMETIMES_VIEWS
