"""Einstein summation, as diagonals, sums and matrix products taken from left to right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from tritonexec.builder.core import Value, op
from tritonexec.builder.linalg import multiply
from tritonexec.builder.promotion import promote_types
from tritonexec.builder.shapes import remap
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.symbolic.expr import Dim
from tritonexec.ir.symbolic.indices import product

_SUBSCRIPTS = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")


@dataclass(frozen=True)
class _Term:
    """A value with one distinct label for each axis."""

    value: Value
    labels: Sequence[str]

    @property
    def sizes(self) -> dict[str, Dim]:
        return dict(zip(self.labels, self.value.shape))

    def arranged(self, *groups: Sequence[str]) -> Value:
        """The value with one axis for each group of labels. A label that it lacks has size 1."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        shape = [product([self.sizes.get(label, 1) for label in group]) for group in groups]
        return self.value.permute(tuple(order)).reshape(tuple(shape))

    def summed_to(self, wanted: set[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        is_trivial = all(self.value.shape[axis] == 1 for axis in axes)  # A real sum widens integers.
        value = self.value.squeeze(axes) if is_trivial else self.value.sum(axes)
        return _Term(value, [label for label in self.labels if label in wanted])


@op
def einsum(equation: str, *operands: Value | Sequence[Value]) -> Value:
    values = [x for each in operands for x in ([each] if isinstance(each, Value) else each)]
    inputs, output = _parse(equation, [x.ndim for x in values])
    terms = [_diagonal(x, labels) for x, labels in zip(values, inputs)]
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        result = _contract(result, term, set(output).union(*(each.labels for each in terms[position:])))
    return result.summed_to(set(output)).arranged(*([label] for label in output))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Axes under an ellipsis are numbered from the right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    valid = len(parts) == len(ranks) and all(_SUBSCRIPTS.fullmatch(part) for part in [*parts, right])
    require(valid, f"{equation!r} is not an equation for {len(ranks)} operands")

    def labels(part: str, hidden: int) -> list[str]:
        before, dots, after = part.partition("...")
        return [*before, *(map(str, range(hidden, 0, -1)) if dots else ()), *after]

    hidden = [rank - len(part.replace(".", "")) for part, rank in zip(parts, ranks)]
    inputs = [labels(part, count) for part, count in zip(parts, hidden)]
    require(list(map(len, inputs)) == list(ranks), f"{equation!r} does not fit operands of ranks {ranks}")
    uses = Counter(label for each in inputs for label in each)
    if not arrow:
        right = "..." + "".join(sorted(label for label in uses if uses[label] == 1 and label.isalpha()))
    output = labels(right, max(hidden))
    valid = len(set(output)) == len(output) and all(label in uses for label in output)
    require(valid, f"the result of {equation!r} repeats a label, or has one that no operand has")
    return inputs, output


def _diagonal(x: Value, labels: Sequence[str]) -> _Term:
    sizes = dict(zip(labels, x.shape))
    if len(sizes) < len(labels):
        require(x.shape == tuple(map(sizes.get, labels)), f"{list(x.shape)} has no such diagonal")
        axes = [list(sizes).index(label) for label in labels]
        x = remap(x, tuple(sizes.values()), lambda index: [index[axis] for axis in axes])
    return _Term(x, list(sizes))


def _contract(a: _Term, b: _Term, wanted: set[str]) -> _Term:
    """The product of two terms, summed over the labels that are not wanted."""
    # A label of size 1 broadcasts, so that the other side can be summed over it alone.
    shared = {label for label in a.labels if a.sizes[label] != 1 and b.sizes.get(label, 1) != 1}
    a, b = a.summed_to(wanted | shared), b.summed_to(wanted | shared)
    inner = [label for label in a.labels if label not in wanted]
    if not inner:
        labels = list(dict.fromkeys([*a.labels, *b.labels]))
        axes = [[label] for label in labels]
        return _Term(a.arranged(*axes) * b.arranged(*axes), labels)
    require(all(a.sizes[label] == b.sizes[label] for label in inner), "the summed axes differ in size")
    batch = [label for label in a.labels if label in b.labels and label in wanted]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    axes = [[label] for label in batch]
    dtype = promote_types(a.value.dtype, b.value.dtype)
    result = multiply(a.arranged(*axes, rows, inner).to(dtype), b.arranged(*axes, inner, columns).to(dtype))
    shape = (*result.shape[:-2], *(a.sizes[label] for label in rows), *(b.sizes[label] for label in columns))
    return _Term(result.reshape(shape), batch + rows + columns)
