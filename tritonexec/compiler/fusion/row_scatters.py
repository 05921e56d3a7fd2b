"""Lets a reduction scatter its own results, so that a GEMV applies RoPE and writes a KV cache.

Element `e` of the updates may depend on row `start + e` of the reduction, and on that row's partner: the row
a fixed distance away that RoPE mixes it with. One program then computes both rows, so each is summed once.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tritonexec.compiler.fusion.loops import Group, locate
from tritonexec.compiler.kernel import Guards, Template, guards_among
from tritonexec.ir.graph import Node
from tritonexec.ir.primitives import Cast, Concat, Pointwise, Reduce, Scatter, View
from tritonexec.ir.symbolic.algebra import substitute
from tritonexec.ir.symbolic.expr import Dim, Index, Var, variables_of
from tritonexec.ir.symbolic.indices import at_least, flatten, less, loop_index, unflatten


@dataclasses.dataclass(frozen=True)
class RowScatters:
    row_count: int
    distance: int = 0  # From a row to its partner, or 0 if rows have none.
    starts: dict[Node, int] = dataclasses.field(default_factory=dict)  # Each scatter's first row.

    @property
    def block(self) -> int:
        """Rows come in blocks of this length, in which the first half pairs with the second."""
        return max(2 * self.distance, 1)

    @property
    def rows(self) -> tuple[Dim, ...]:
        """The rows that one point of the loops computes."""
        block, row = loop_index((self.row_count // self.block, self.distance or 1))
        first = block * self.block + row
        return (first, first + self.distance) if self.distance else (first,)

    @property
    def axes(self) -> tuple[Var, ...]:
        return tuple(variables_of(Var, *self.rows))

    def elements(self, node: Node, group: Group) -> list[tuple[Index, Guards]]:
        """The elements of a member, or of a scatter's updates, that one point of the loops computes."""
        if node not in self.starts:
            (own,), (index, _) = group.axes, locate(node, group)
            return [(tuple(substitute(i, {own: row}) for i in index), ()) for row in self.rows]
        updates, start, elements = node.inputs[1].type, self.starts[node], []
        has_whole_blocks = start % self.block == 0 and updates.numel % self.block == 0
        for row in self.rows:
            tested = self.rows[0] if has_whole_blocks else row  # So that partners share their guards.
            tests = at_least(tested, start), less(tested, start + updates.numel)
            if False not in tests:
                elements.append((unflatten(row - start, updates.shape), guards_among(tests)))
        return elements


def with_scatter(
    existing: RowScatters | None, node: Node, group: Group, is_ready: Callable[[Node], bool]
) -> RowScatters | None:
    """The group's scatters with `node` added, or None if the group cannot write it.

    `is_ready` says which values do not depend on the group.
    """
    assert isinstance(node.op, Scatter)
    if node.op.combine or group.template is not Template.REDUCTION or len(group.axes) != 1:
        return None
    count, updates = group.axes[0].extent, node.inputs[1]
    if not isinstance(count, int) or not isinstance(updates.type.numel, int):
        return None
    existing = existing or RowScatters(count)
    read = _rows_read(updates, (0,) * updates.type.rank, group, is_ready)
    rows = [row for row in read or () if isinstance(row, int)]  # The rows that the first update reads.
    if not rows or min(rows) + updates.type.numel > count:
        return None
    distance = max(rows) - min(rows)
    result = RowScatters(count, distance or existing.distance, existing.starts | {node: min(rows)})
    if count % result.block:
        return None
    for scatter in result.starts:
        for index, _ in result.elements(scatter, group):
            read = _rows_read(scatter.inputs[1], index, group, is_ready)
            if read is None or not read <= set(result.rows):
                return None
    return result


def _rows_read(node: Node, index: Index, group: Group, is_ready: Callable[[Node], bool]) -> set[Dim] | None:
    """The group's rows that one element of `node` depends on, or None if they cannot be worked out."""
    rows: set[Dim] = set()
    pending, seen = [(node, index)], set()
    while pending:
        node, index = element = pending.pop()
        if element in seen or is_ready(node):
            continue
        seen.add(element)
        if isinstance(node.op, Reduce) and node in group.anchors:
            rows.add(flatten(index, node.type.shape))
        elif isinstance(node.op, View):
            pending.append((node.inputs[0], node.op.source_index(index, node.inputs[0].type.shape)))
        elif isinstance(node.op, Pointwise | Cast):
            pending += [(each, index) for each in node.inputs]
        elif isinstance(node.op, Concat):
            pieces = node.op.pieces_at(index, [each.type for each in node.inputs])
            pending += [(node.inputs[which], source) for which, source, _ in pieces]
        else:
            return None
    return rows
