"""Walks an FX graph, and gathers every op that cannot be lowered before it gives up."""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.fx.node import map_arg

from tritonexec.errors import Error, UnsupportedError
from tritonexec.frontends.torch.aliasing import Alias
from tritonexec.frontends.torch.decomposition import map_leaves, name_of
from tritonexec.frontends.torch.dynamic_shapes import SYMBOLIC, DataDependentSize
from tritonexec.frontends.torch.lowering import AtenLowering, leaves
from tritonexec.frontends.torch.tracing import OWN_FOLDERS

# Higher-order ops that only set a mode around a subgraph, which is followed by its operands.
_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast", "wrap", "tag_activation_checkpoint")
_PLACES_SHOWN = 3


class _Lost:
    """In place of a tensor whose very shape is unknown."""


class Walker:
    def __init__(
        self, lowering: AtenLowering, module_names: Mapping[str, str] | None, device_names: Collection[str]
    ) -> None:
        self.lowering, self.g = lowering, lowering.g
        self.module_names, self.device_names = module_names, device_names
        self.assignments: list[Any] = []  # Pairs of a buffer and the tensor that takes its place.
        self._problems: dict[tuple[str, str], list[fx.Node]] = {}
        self._has_lost_a_size = False

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = operator.attrgetter(str(node.target))(module)
            elif node.target is operator.getitem:
                values[node] = args[0] if args[0] is _Lost else args[0][args[1]]
            elif node.op != "placeholder":
                values[node] = self._call(node, args, kwargs)

    def finish(self) -> None:
        lines = []
        for (op, reason), nodes in self._problems.items():
            places = [self._place(node) for node in nodes[:_PLACES_SHOWN]]
            places += [f"{len(nodes) - len(places)} more"] if len(nodes) > len(places) else []
            lines.append(f"  {op}{': ' if reason else ''}{reason}" + "".join(f"\n    at {p}" for p in places))
        if lines:
            raise UnsupportedError("\n".join(["these ops are not supported:", *lines]))

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        traced, name = node.meta.get("val"), getattr(node.target, "__name__", "")
        if name in _WRAPPERS:
            at = next(i for i, each in enumerate(args) if isinstance(each, fx.GraphModule))
            return self.run(args[at], args[at + 1 :])
        if not isinstance(node.target, OpOverload) and isinstance(traced, (*SYMBOLIC, int, float)):
            return traced  # Arithmetic on sizes, which carries its own expression.
        if any(each is _Lost for each in leaves((args, kwargs), type)):
            return self._stand_in(traced)
        try:
            if name == "cond":
                return self._cond(traced, *args)
            if not isinstance(node.target, OpOverload):
                raise UnsupportedError("")
            with self.g.on(self._device(node)), self.g.origin(name_of(node.target), node.name):
                if node.name.startswith("copy__default") and not node.users:
                    # Export's form of `self.buffer = new`, which leaves the old tensor as it was.
                    self.assignments.append(args)
                    return args[0]
                return self.lowering.lower(node.target, args, kwargs, traced)
        except Error as error:
            is_echo = isinstance(error, DataDependentSize) and self._has_lost_a_size and not _makes_size(node)
            if not is_echo:
                reason = re.sub(r"^node '.*?' \(.*?\): ", "", str(error))
                op = str(node.target) if isinstance(node.target, OpOverload) else name or str(node.target)
                self._problems.setdefault((op, reason), []).append(node)
            return self._stand_in(traced)

    def _cond(self, traced: Any, test: Any, yes: Any, no: Any, operands: Any) -> list[Alias]:
        """Runs both branches, which torch requires to be pure, and chooses between their results."""
        if isinstance(test, bool):
            return self.run(yes if test else no, operands)
        sizes, fresh = self.lowering.sizes, self.lowering.fresh
        with self.g.origin("cond"):
            chosen = (test.read() if isinstance(test, Alias) else sizes.number(test)).reshape(()).bool()
            branches = (yes, chosen), (no, ~chosen)
        results = []
        for branch, taken in branches:
            self.lowering.assertions.branches.append(taken)
            results.append(self.run(branch, operands))
            self.lowering.assertions.branches.pop()
        with self.g.origin("cond"):
            pairs = zip(*results, traced)
            return [fresh(sizes.conform(a.read().where(chosen, b.read()), x), x) for a, b, x in pairs]

    def _stand_in(self, traced: Any) -> Any:
        """Something to go on with, so that later ops are still examined."""

        def zeros(fake: Any) -> Any:
            if not isinstance(fake, torch.Tensor):
                return fake
            return self.lowering.fresh(self.g.full(self.lowering.sizes.shape(fake), 0, fake.dtype), fake)

        try:
            return _Lost if traced is None else map_leaves(traced, zeros)
        except Error:
            self._has_lost_a_size = True
            return _Lost

    def _module(self, node: fx.Node) -> str:
        """The qualified name of the innermost module that the node stands in."""
        stack = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        if self.module_names is None:
            return stack[-1] if stack else ""
        for path in reversed(stack):
            owner, _, rest = path.partition(".")
            if owner in self.module_names:
                return f"{self.module_names[owner]}.{rest}".strip(".")
        return ""

    def _device(self, node: fx.Node) -> str | None:
        path = self._module(node) if self.device_names else ""
        while path and path not in self.device_names:
            path = path.rpartition(".")[0]
        return path or None

    def _place(self, node: fx.Node) -> str:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        lines = [f"{file}:{line}" for file, line in frames if not file.startswith(OWN_FOLDERS)]
        module = self._module(node)
        return (
            f"node {node.name!r}" + (f" in {module}" if module else "") + (f", {lines[-1]}" if lines else "")
        )


def _makes_size(node: fx.Node) -> bool:
    return torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ())
