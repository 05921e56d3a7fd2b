"""Value numbering of the ops that a trace runs: tensors that are computed alike get the same number."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import sympy
import torch

from tritonexec.frontends.torch.blind_spots import bytes_of
from tritonexec.frontends.torch.dynamic_shapes import SYMBOLIC
from tritonexec.frontends.torch.layouts import layout_of
from tritonexec.frontends.torch.oplog import OpCall, tensors_in
from tritonexec.utils.compat import OpOverload, is_data_dependent, storage_id

_OVERWRITES = ("aten::copy_", "aten::fill_", "aten::zero_")


class ValueNumbers:
    """A number stands for the contents of a storage, so that a write is seen through every view."""

    def __init__(self) -> None:
        self.contents: dict[int, int] = {}  # By storage, for those that an op has made or written.
        self.read: set[int] = set()  # The storages that an op has read.
        self.random: set[int] = set()  # The numbers of random draws.
        self._real: dict[int, int] = {}  # The storage of each real tensor, by that of its fake twin.
        self._numbers: dict[Hashable, int] = {}
        self._operands: dict[int, list[int]] = {}
        self._symbols: dict[Any, int] = {}  # Torch makes a new symbol for each `item()`, however alike.

    def storage(self, tensor: torch.Tensor) -> int:
        return self._real.get(storage_id(tensor), storage_id(tensor))

    def initial(self, tensor: torch.Tensor) -> int:
        """The number of what the tensor's storage held before any op."""
        return self._number(self.storage(tensor))

    def current(self, tensor: torch.Tensor) -> int:
        return self.contents.get(self.storage(tensor), self.initial(tensor))

    def key(self, value: Any) -> Hashable:
        """Equal for tensors, or for other operands, that are sure to be equal."""
        if torch.is_tensor(value):
            return self.current(value), layout_of(value)
        if symbols := self._known_symbols(value):
            return value.node.expr.xreplace(
                {each: sympy.Symbol(f"#{self._symbols[each]}") for each in symbols}
            )
        return repr(value)

    def depends(self, tensor: torch.Tensor, roots: Collection[int]) -> bool:
        """Whether the tensor is computed from any of these numbers."""
        waiting = [self.current(tensor)]
        seen = set(waiting)
        for each in waiting:
            fresh = set(self._operands.get(each, ())) - seen
            seen |= fresh
            waiting += fresh
        return not seen.isdisjoint(roots)

    def observe(self, call: OpCall) -> None:
        """The caller keeps `call` alive, since a freed storage would pass its id on."""
        op, operands, written, results = call.op, call.operands, call.written, [*call.results.values()]
        tensors, literal = tensors_in(operands), call.literal
        if literal is None and (written or getattr(op, "is_view", False)):
            for base, alias in zip(written or tensors[:1] * len(results), results):
                self._real[storage_id(alias)] = self.storage(base)
        made = {at: x for at, x in call.results.items() if self.storage(x) not in map(self.storage, tensors)}
        symbols = [each for each in _data_symbols(call) if each not in self._symbols]
        if getattr(op, "is_view", False) and literal is None:
            return
        unread = tensors if literal is not None or call.reads_only_a_type else _overwritten(call)
        keys = [layout_of(x) if any(x is each for each in unread) else self._operand_key(x) for x in operands]
        keys += [] if literal is None else [bytes_of(literal)]
        tensors = [x for x in tensors if not any(x is each for each in unread)]
        self.read.update(map(self.storage, tensors))
        sources = list(map(self.current, tensors))
        sources += [self._symbols[each] for x in operands for each in self._known_symbols(x)]
        for position, made_here in [
            *enumerate([*written, *symbols], -len(written) - len(symbols)),
            *made.items(),
        ]:
            number = self._number((op, position, *keys))
            self._operands[number] = sources
            self.random |= {number} if call.is_random else set()
            if torch.is_tensor(made_here):
                self.contents[self.storage(made_here)] = number
            else:
                self._symbols[made_here] = number

    def _operand_key(self, operand: Any) -> Hashable:
        """A branch of `torch.cond` is traced anew at each call."""
        return operand.code if isinstance(operand, torch.fx.GraphModule) else self.key(operand)

    def _known_symbols(self, value: Any) -> set[Any]:
        return value.node.expr.free_symbols & self._symbols.keys() if isinstance(value, SYMBOLIC) else set()

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _data_symbols(call: OpCall) -> list[Any]:
    """The symbols that stand for values in tensors, in the call's result or its sizes."""
    symbols = (each for x in call.numbers for each in x.node.expr.free_symbols)
    return list(dict.fromkeys(filter(is_data_dependent, symbols)))


def _overwritten(call: OpCall) -> list[torch.Tensor]:
    """The tensor whose whole storage the call replaces, if there is one."""
    if not isinstance(call.op, OpOverload) or not call.op.name().startswith(_OVERWRITES):
        return []
    return [x for x in call.written if str(x.numel() * x.itemsize) == str(x.untyped_storage().nbytes())]
