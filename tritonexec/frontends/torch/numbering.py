"""Value numbering of the ops that a trace runs: tensors that are computed alike get the same number."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import torch

from tritonexec.frontends.torch.blind_spots import literal_of
from tritonexec.frontends.torch.layouts import layout_of
from tritonexec.utils.compat import OpOverload, pytree, schema_of, storage_id


class ValueNumbers:
    """A number stands for the contents of a storage, so that a write is seen through every view."""

    def __init__(self) -> None:
        self.contents: dict[int, int] = {}  # By storage, for those that an op has made or written.
        self.read: set[int] = set()  # The storages that an op has read.
        self._real: dict[int, int] = {}  # The storage of each real tensor, by that of its fake twin.
        self._numbers: dict[Hashable, int] = {}
        self._operands: dict[int, list[int]] = {}
        self._alive: list[Any] = []  # A freed storage would pass its id on.

    def storage(self, tensor: torch.Tensor) -> int:
        return self._real.get(storage_id(tensor), storage_id(tensor))

    def initial(self, tensor: torch.Tensor) -> int:
        """The number of what the tensor's storage held before any op."""
        return self._number(self.storage(tensor))

    def current(self, tensor: torch.Tensor) -> int:
        return self.contents.get(self.storage(tensor), self.initial(tensor))

    def key(self, value: Any) -> Hashable:
        """Equal for tensors, or for other operands, that are sure to be equal."""
        return (self.current(value), layout_of(value)) if torch.is_tensor(value) else repr(value)

    def depends(self, tensor: torch.Tensor, roots: Collection[int]) -> bool:
        """Whether the tensor is computed from any of these numbers."""
        waiting = [self.current(tensor)]
        seen = set(waiting)
        for each in waiting:
            fresh = set(self._operands.get(each, ())) - seen
            seen |= fresh
            waiting += fresh
        return not seen.isdisjoint(roots)

    def observe(self, op: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        schema, operands = schema_of(op), pytree.tree_leaves((args, kwargs))
        tensors = _tensors(operands)
        given = dict(zip((each.name for each in schema.arguments), args)) | kwargs
        written = _tensors([given.get(each.name) for each in schema.arguments if each.is_write])
        literal, results = literal_of(op, args), _tensors(result)
        self._alive += [*tensors, *results]
        if literal is None and (written or op.is_view):
            for base, alias in zip(written or tensors[:1] * len(results), results):
                self._real[storage_id(alias)] = self.storage(base)
        made = [x for x in results if self.storage(x) not in map(self.storage, tensors)]
        if not (made or written or torch.Tag.data_dependent_output in op.tags):  # A view, or a query.
            return
        if literal is not None or "::new_" in schema.name or schema.name.endswith("_like"):
            # These take only a type from their tensor.
            keys, tensors = (
                [literal, *(layout_of(x) if torch.is_tensor(x) else repr(x) for x in operands)],
                [],
            )
        else:
            keys = list(map(self.key, operands))
        self.read.update(map(self.storage, tensors))
        sources = list(map(self.current, tensors))
        for position, tensor in enumerate([*written, *made]):
            self.contents[self.storage(tensor)] = number = self._number((op, position, *keys))
            self._operands[number] = sources

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(tree) if torch.is_tensor(each)]
