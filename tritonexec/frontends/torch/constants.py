"""Lets Python branch on a tensor that is made only of weights and literals, by computing it while tracing.

To torch, the `item()` of any tensor is a symbol, on which it cannot branch. Where it gives up, the ops that
led to each symbol are run on the real weights. Those weights have then shaped the graph, and must not change.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from tritonexec.errors import UnsupportedError
from tritonexec.frontends.torch import patches
from tritonexec.frontends.torch.disguise import HOST
from tritonexec.frontends.torch.dynamic_shapes import SYMBOLIC
from tritonexec.frontends.torch.oplog import OpCall, fake_of, tensors_in, written_among
from tritonexec.frontends.torch.owners import has_identity, identity
from tritonexec.frontends.torch.snapshot import Change
from tritonexec.utils import compat
from tritonexec.utils.compat import FakeTensor, OpOverload, pytree, storage_id

_ITEM = torch.ops.aten._local_scalar_dense.default


class _NotConstant(Exception):
    pass


class Constants:
    """Watches one export, whose ops so far are `calls`."""

    def __init__(self, weights: Sequence[tuple[str, torch.Tensor]], calls: Sequence[OpCall]) -> None:
        self.baked: dict[Hashable, torch.Tensor] = {}  # The real tensors that Python has read, by `identity`.
        self._weights, self._calls = weights, calls
        self._values: dict[Any, Any] = {}  # By symbol.

    def deciding_branches(self) -> AbstractContextManager[Any]:
        mode = compat.fake_mode()

        def evaluate(
            original: Callable[..., Any], _: Any, env: Any, node: Any, *args: Any, **kwargs: Any
        ) -> Any:
            try:
                return original(env, node, *args, **kwargs)
            except GuardOnDataDependentSymNode as error:
                try:
                    return node.expr.subs({each: self._value(each, mode) for each in node.expr.free_symbols})
                except _NotConstant:
                    raise error from None

        return patches.intercept(ShapeEnv, "evaluate_sym_node", evaluate)

    def tolist(self, tensor: torch.Tensor) -> Any:
        """For a real tensor, of which torch gives the values and no symbols."""
        self.baked[identity(tensor)] = tensor
        with patches.outside_trace():
            return tensor.tolist()

    def refuse_changes(self, changes: Iterable[Change]) -> None:
        """A call that changes what it has read would have to take another branch the next time."""
        if not self.baked:
            return
        mode = compat.fake_mode()
        replaced = [fake_of(each.old, mode) for each in changes if each.is_assignment]
        changed = [x for x in self.baked.values() if any(fake_of(x, mode) is old for old in replaced)]
        for tensor in [*changed, *written_among(self.baked.values(), self._calls)]:
            name = next((repr(name) for name, x in self._weights if x is tensor), "a tensor")
            raise UnsupportedError(
                f"the source changes {name}, and its Python code reads the values, in a branch or with "
                "`tolist`. A graph would keep the first call's: make it a buffer, and choose with "
                "torch.where or torch.cond"
            )

    def drop_assertions(self, module: torch.fx.GraphModule) -> None:
        """Torch asserts each symbol's range. Where the value is known, no kernel need check that."""
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            condition = node.args[0].meta.get("val") if isinstance(node.args[0], torch.fx.Node) else None
            test = condition.node.expr if isinstance(condition, torch.SymBool) else sympy.true
            if test.free_symbols & self._values.keys() and test.subs(self._values) == sympy.true:
                module.graph.erase_node(node)

    def _value(self, symbol: Any, mode: Any) -> Any:
        if symbol not in self._values:
            for position, call in enumerate(self._calls):
                if call.op is _ITEM and [x.node.expr.free_symbols for x in call.numbers] == [{symbol}]:
                    value = self._computed(call.args[0], self._calls[:position], mode)
                    self._values[symbol] = sympy.sympify(int(value) if isinstance(value, bool) else value)
                    break
        if self._values.get(symbol, sympy.nan) is sympy.nan:  # Sympy cannot compare a NaN.
            raise _NotConstant
        return self._values[symbol]

    def _computed(self, scalar: torch.Tensor, calls: Sequence[OpCall], mode: Any) -> Any:
        weights = {id(fake): (fake, x) for _, x in self._weights for fake in [fake_of(x, mode)]}
        needed, read = _leading_to(scalar, calls, mode), {}
        values: dict[int, torch.Tensor] = {}  # By the id of the fake tensor.

        def real(x: Any) -> Any:
            if isinstance(x, SYMBOLIC):
                raise _NotConstant
            if not torch.is_tensor(x):
                return HOST if isinstance(x, torch.device) else x
            if id(x) not in values:
                weight = weights[id(x)][1] if id(x) in weights else x
                if not has_identity(weight) or weight.is_meta:
                    raise _NotConstant
                values[id(x)], read[identity(weight)] = weight.detach().to(HOST, copy=True), weight
            return values[id(x)]

        with patches.outside_trace(), HOST:
            for call in needed:
                if call.is_random or not isinstance(call.op, OpOverload):
                    raise _NotConstant
                args = call.args
                if call.reads_only_a_type:
                    shape = [0] if "::new_" in call.op.name() else [*map(real, args[0].shape)]
                    args = torch.empty(shape, dtype=args[0].dtype), *args[1:]
                args, kwargs = pytree.tree_map(real, (args, call.kwargs))
                results = tensors_in(call.op(*args, **kwargs))
                values |= {id(fake): results[position] for position, fake in call.results.items()}
            value = real(scalar).item()
        self.baked |= {key: x for key, x in read.items() if any(x is each for _, each in self._weights)}
        return value


def _leading_to(tensor: torch.Tensor, calls: Sequence[OpCall], mode: Any) -> list[OpCall]:
    """The calls on which the tensor's values depend: those that make it, and those that write to it."""
    needed: list[OpCall] = []
    tensors: dict[int, torch.Tensor] = {}
    storages: set[int] = set()

    def need(x: torch.Tensor) -> None:
        if x.layout != torch.strided:
            raise _NotConstant
        fake = fake_of(x, mode)
        tensors[id(fake)] = fake
        storages.add(storage_id(fake))

    need(tensor)
    for call in reversed(calls):
        written = (storage_id(fake_of(x, mode)) for x in call.written)
        if any(isinstance(x, FakeTensor) and id(x) in tensors for x in call.results.values()) or storages & {
            *written
        }:
            needed.append(call)
            for x in () if call.reads_only_a_type else tensors_in(call.operands):
                need(x)
    return needed[::-1]
