"""Decides whether what a call leaves behind would make the next call differ, which a graph cannot follow.

A tensor that replaces one of the same type becomes state. For any other change, the source is traced twice
in a row. If the second call computes the same as the first and changes nothing more, then so does every
later one: the change was a cache. Otherwise a tensor that carries data to the next call is refused, and a
Python value gets a warning.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tritonexec.errors import UnsupportedError
from tritonexec.frontends.torch.numbering import ValueNumbers
from tritonexec.frontends.torch.snapshot import Change, leaves_of
from tritonexec.ir.trees import TreeSpec
from tritonexec.utils.compat import observe_fake_ops
from tritonexec.utils.reporting import listed, warn


@dataclass(frozen=True)
class Outcome:
    """What one call of the source returned and changed."""

    tree: TreeSpec
    results: list[Any]  # The leaves of `tree`.
    changes: list[Change]
    tensors: list[torch.Tensor]  # All that it could reach when it started.
    outside_effects: Sequence[Callable[[], object]] = ()  # To repeat those that were undone.

    @property
    def state(self) -> list[Change]:
        return [each for each in self.changes if _is_state(each)]

    @property
    def lost(self) -> list[Change]:
        """The changes that a graph does not repeat."""
        return [each for each in self.changes if not _is_state(each)]


@dataclass(frozen=True)
class Verdict:
    """The names of the lost changes that matter."""

    carried: Sequence[str] = ()  # Tensors that take data to the next call.
    stored: Sequence[str] = ()  # Tensors that are only left for the user to read.
    values: Sequence[str] = ()

    def report(self) -> None:
        if self.carried:
            raise UnsupportedError(
                f"the source keeps tensors in {listed(self.carried)} for its next call, which a compiled "
                "graph cannot do, since state keeps its type and its place: allocate a buffer at its full "
                "size before compiling, and write into it"
            )
        if self.stored:
            warn(
                f"the source stores tensors in {listed(self.stored)}, which the compiled graph does not do. "
                "Return them, or to keep one as state, make it a buffer that has its shape from the start"
            )
        if self.values:
            warn(
                f"the source changes the Python state in {listed(self.values)}, but every compiled call "
                "behaves as the first one would. If results depend on it, keep it in a tensor buffer that is "
                "updated in place, or pass it in as a tensor"
            )


def second_call(call: Callable[[Sequence[torch.Tensor]], Outcome], inputs: Sequence[torch.Tensor]) -> Verdict:
    """Calls the source twice, inside a trace, and compares the calls."""
    numbers, copies = ValueNumbers(), [each.clone() for each in inputs]

    def keys(value: Any) -> list[Hashable]:
        return list(map(numbers.key, _tensors_in(value)))

    def computed(outcome: Outcome, given: Sequence[torch.Tensor]) -> list[Any]:
        """Equal for calls that return the same, and do the same to their inputs and their state."""
        assigned = {c.name: keys(c.new) for c in outcome.state if not any(_is_in(c, x) for x in first.lost)}
        return [repr(outcome.tree), assigned, *map(numbers.key, [*outcome.results, *first.tensors, *given])]

    with observe_fake_ops(numbers.observe):
        first = call(inputs)
        expected, held = computed(first, inputs), {change.name: keys(change.new) for change in first.lost}
        written = [each for each in first.tensors if numbers.storage(each) in numbers.contents]
        data = set(map(numbers.initial, [*inputs, *written, *(change.old for change in first.state)]))
        holds_data = {c.name for c in first.lost if any(numbers.depends(x, data) for x in _tensors_in(c.new))}

        # The second call seems to get the first one's inputs and state, so only lost changes set it apart.
        twins = [*zip(copies, inputs), *zip(written, written), *((c.new, c.old) for c in first.state)]
        numbers.contents |= {numbers.storage(new): numbers.initial(old) for new, old in twins}
        numbers.read.clear()
        try:
            second = call(copies)
        except Exception:  # It fails on what the first call left.
            failing = [change.name for change in first.lost if change.name in holds_data]
            return Verdict(carried=failing, values=list(held))

    is_repeated = computed(second, copies) == expected
    read = numbers.read | set(map(numbers.storage, _tensors_in(second.results)))
    carried, stored, values = [], [], []
    for change in first.lost:
        name, tensors = change.name, _tensors_in(change.new)
        again = [each for each in second.changes if _is_in(each, change)]
        varies = name in holds_data or keys(change.new) != held[name] or any(keys(c.new) for c in again)
        is_read = not read.isdisjoint(map(numbers.storage, tensors))
        is_dropped = len(tensors) < len(_tensors_in(change.old))
        is_resized = change.is_assignment and not all(map(_is_state, again))
        if (varies and is_read) or is_resized or (is_dropped and not is_repeated):
            carried.append(name)
        elif name in holds_data:
            stored.append(name)
        elif len(leaves_of(change.new)) > len(tensors) or not all(c.is_assignment for c in again):
            values.append(name)  # It holds a dynamic size, or it goes on changing.
    is_settled = all(any(_is_in(each, change) for change in first.lost) for each in second.lost)
    if not (values or (is_repeated and is_settled)):
        values = [name for name in held if name not in stored] or stored
    return Verdict(carried, stored, values)


def _is_in(inner: Change, outer: Change) -> bool:
    return f"{inner.name}.".startswith(f"{outer.name}.")


def _is_state(change: Change) -> bool:
    old, new = change.old, change.new
    # As text, since comparing a dynamic size would add a guard.
    return change.is_assignment and old.dtype == new.dtype and str(old.shape) == str(new.shape)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in leaves_of(value) if torch.is_tensor(each)]
