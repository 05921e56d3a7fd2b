"""Decides which nodes share a kernel.

Most nodes are lazy: they belong to no kernel, and whoever needs one recomputes it at the index it wants.
That is how chains of pointwise ops and views fuse. One pass in graph order places the rest:

- An anchor (matmul, attention, reduction, scan) opens a group, whose loop variables are the anchor's own.
- A node that follows members of a group one-to-one becomes a member too: an epilogue. Its index, in the
  group's variables, is pushed forward through reshapes and permutes.
- A lazy node that must reach memory becomes a root of a pointwise group. So does a scatter, unless the
  reduction before it can write it.

Groups run in the order they were opened, and a node joins none that is earlier than one it needs.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tritonexec.compiler.fusion.cost import FusionCost
from tritonexec.compiler.fusion.loops import (
    MAX_REDUCTIONS,
    Group,
    along_rows,
    anchor_index,
    is_sibling,
    lay_out_loops,
)
from tritonexec.compiler.fusion.roles import (
    dot_operands,
    is_anchor,
    is_fixed,
    is_transparent,
    under_rearranging,
)
from tritonexec.compiler.fusion.row_scatters import RowScatters, with_scatter
from tritonexec.compiler.kernel import Template
from tritonexec.ir.graph import Graph, Node
from tritonexec.ir.primitives import (
    Attention,
    Bitcast,
    Cast,
    Expand,
    Gather,
    Matmul,
    Opaque,
    Pointwise,
    Reduce,
    Scatter,
    Slice,
    View,
)
from tritonexec.ir.primitives.reductions import POSITIONAL
from tritonexec.ir.symbolic.expr import Index, upper, variables
from tritonexec.ir.symbolic.indices import flatten, product
from tritonexec.plan import Buffer

LOOKBACK = 4  # How many recent groups an independent node may join. Further back, lifetimes suffer.
MAX_STORES = 64
MAX_REPEATED_LOADS = 8
SMALL = 1 << 16  # Up to here a launch costs more than idle lanes, so roots of any shape share a kernel.


@dataclass(frozen=True)
class Needs:
    """The latest groups that a value depends on, by position."""

    any: int = -1
    memory: int = -1  # Of those whose part it cannot recompute, and so must read after they have run.

    @staticmethod
    def of(parts: Sequence[Needs]) -> Needs:
        return Needs(
            max((each.any for each in parts), default=-1), max((each.memory for each in parts), default=-1)
        )

    def can_run_in(self, group: Group) -> bool:
        return self.any <= group.position and self.memory < group.position


class Grouping:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.groups: list[Group] = []
        self.home: dict[Node, Group] = {}
        self.barriers = set(dot_operands(graph))  # Values that are read from memory, never recomputed.
        self.needs: dict[Node, Needs] = {}
        self.row_scatters: dict[Group, RowScatters] = {}
        self._weights: dict[Node, FusionCost] = {}
        self._unplaced_users = Counter(each for node in graph.nodes for each in dict.fromkeys(node.inputs))

    def place(self, node: Node) -> None:
        self._forget_weights_before(node)
        if isinstance(node.op, Opaque):
            self._place_opaque(node)
        elif isinstance(node.op, Scatter):
            self._place_scatter(node)
        elif is_fixed(node):
            self.needs[node] = Needs()
        elif is_anchor(node):
            self._place_anchor(node)
        elif not self._follow_members(node):
            if self._rereads_too_much(node):
                self.materialise(node.inputs[0])
            self._weights[node] = self._lighten(node)
            self.needs[node] = Needs.of([self.needs[each] for each in node.inputs])
            if node in self.barriers or self._reads_part_of_scatter_base(node):
                self.materialise(node)

    def sink(self, node: Node, buffer: Buffer) -> None:
        """Has `node` written to `buffer`."""
        (self._root(node) if is_fixed(node) else self.home.get(node) or self._root(node)).sinks.append(
            (node, buffer)
        )

    def materialise(self, node: Node) -> None:
        if not is_fixed(node):
            position = (self.home.get(node) or self._root(node)).position
            self.barriers.add(node)
            self.needs[node] = Needs(position, position)

    def _open(self, template: Template | None, node: Node) -> Group:
        self.groups.append(Group(len(self.groups), template, node.device))
        return self.groups[-1]

    def _recent(self, template: Template | None, node: Node, needs: Needs) -> Iterator[Group]:
        for group in reversed(self.groups[-LOOKBACK:]):
            if group.template is template and group.device == node.device and needs.can_run_in(group):
                yield group

    def _settle(self, node: Node, group: Group) -> None:
        self.home[node] = group
        self.needs[node] = Needs(group.position, group.position)

    # Weights

    def _weight(self, node: Node, within: Group | None = None) -> FusionCost:
        home = self.home.get(node)
        if home is not None and node in home.members:
            return self._weights[node] if home is within else FusionCost.of_stored(node)
        return FusionCost.of_stored(node) if is_fixed(node) or node in self.barriers else self._weights[node]

    def _weigh(self, node: Node, within: Group | None = None) -> FusionCost:
        return FusionCost.of(node, [self._weight(each, within) for each in node.inputs])

    def _lighten(self, node: Node) -> FusionCost:
        """Materialises operands, the heaviest first, until `node` is within the limits."""
        weight = self._weigh(node)
        if weight.size > 1:
            for operand in sorted(node.inputs, key=lambda each: -self._weight(each).size):
                while isinstance(operand.op, Expand):
                    (operand,) = operand.inputs
                self.materialise(operand)
                if (weight := self._weigh(node)).size <= 1:
                    break
        return weight

    def _rereads_too_much(self, node: Node) -> bool:
        """Whether `node` has each row of a reduction repeat many loads, as a GEMV would after a pooling."""
        if not isinstance(node.op, Expand) or len(self._weight(node.inputs[0]).loads) <= MAX_REPEATED_LOADS:
            return False
        users = self.graph.users
        return any(isinstance(each.op, Reduce) for user in users[node] for each in users[user])

    def _reads_part_of_scatter_base(self, node: Node) -> bool:
        """Such a read is done at once, as in `cache[i] += x`, so that the scatter can then work in place."""
        if not isinstance(node.op, Gather | Slice) or not is_fixed(base := node.inputs[0]):
            return False
        return any(isinstance(user.op, Scatter) and user.inputs[0] is base for user in self.graph.users[base])

    def _admit(self, group: Group, weight: FusionCost) -> bool:
        total = FusionCost.union([group.weight, weight])
        if total.size > 1 and group.weight.size:
            return False
        group.weight = total
        return True

    def _forget_weights_before(self, node: Node) -> None:
        """Keeps memory linear: only the loads are of interest once a node's users are all placed."""
        for operand in dict.fromkeys(each for user in dict.fromkeys(node.inputs) for each in user.inputs):
            if not self._unplaced_users[operand] and operand in self._weights:
                self._weights[operand] = FusionCost(loads=self._weights[operand].loads)
        self._unplaced_users.subtract(set(node.inputs))

    # Roots

    def _root(self, node: Node) -> Group:
        needs = self.needs[node]
        weight = FusionCost.of_stored(node) if is_fixed(node) else self._weights[node]
        group = self._pointwise_group(node, under_rearranging(node).type.shape, needs, weight)
        group.roots.append(node)
        if not is_fixed(node):
            self.home[node] = group
            self.needs[node] = Needs(group.position, needs.memory)
        return group

    def _pointwise_group(self, node: Node, shape: Index, needs: Needs, weight: FusionCost) -> Group:
        for group in self._recent(Template.POINTWISE, node, needs):
            alike = _squeezed(shape) == _squeezed(group.shape)
            shares = product(shape) == product(group.shape) and weight.sources & group.weight.sources
            small = max(upper(product(shape)), upper(product(group.shape))) <= SMALL
            if (alike or shares or small) and len(group.roots) < MAX_STORES and self._admit(group, weight):
                return group
        group = self._open(Template.POINTWISE, node)
        group.shape, group.weight = shape, weight
        return group

    def _place_scatter(self, node: Node) -> None:
        base, updates, *indices = node.inputs
        self.materialise(base)
        self._lighten(node)
        operands = [updates, *indices]
        copied = Needs(*[self.needs[base].any] * 2)
        needs = Needs.of([copied, *(self.needs[each] for each in operands)])
        weight = FusionCost.union([self._weight(each) for each in operands])
        group = self._scattering_reduction(node, weight)
        group = group or self._pointwise_group(node, updates.type.shape, needs, weight)
        group.roots.append(node)
        self._settle(node, group)

    def _scattering_reduction(self, node: Node, weight: FusionCost) -> Group | None:
        """The group that computes the scatter's updates, if it can write them too."""
        base, updates, *indices = node.inputs
        position = self.needs[updates].any

        def is_ready(each: Node) -> bool:
            return self.needs[each].any < position

        # A write before another reader of the base would have to copy it.
        if position < 0 or len(self.graph.users[base]) > 1 or not all(map(is_ready, (base, *indices))):
            return None
        group = self.groups[position]
        only_scatters = all(isinstance(root.op, Scatter) for root in group.roots)
        if group.device != node.device or not only_scatters or len(group.roots) >= MAX_STORES:
            return None
        scatters = with_scatter(self.row_scatters.get(group), node, group, is_ready)
        if scatters is None or not self._admit(group, weight):
            return None
        self.row_scatters[group] = scatters
        return group

    def _place_opaque(self, node: Node) -> None:
        def step(each: Node) -> object:
            return dataclasses.replace(each.op, result=0), each.inputs, each.device  # type: ignore[call-arg]

        users = self.graph.users[node.inputs[0]] if node.inputs else []
        placed = (each for each in users if isinstance(each.op, Opaque) and each in self.home)
        group = next((self.home[each] for each in placed if step(each) == step(node)), None)
        group = group or self._open(None, node)
        group.anchors.append(node)
        self._settle(node, group)

    # Members

    def _member_operands(self, node: Node) -> tuple[Group, list[Index]] | None:
        """The group that `node` would follow, and the indices of its operands there."""
        latest = Needs.of([self.needs[each] for each in node.inputs]).any
        if latest < 0 or (group := self.groups[latest]).device != node.device:
            return None
        if not all(each in group.members or self.needs[each].can_run_in(group) for each in node.inputs):
            return None
        indices = [group.members[each] for each in node.inputs if each in group.members]
        return (group, indices) if indices and all(each == indices[0] for each in indices) else None

    def _join(self, node: Node, group: Group, index: Index) -> bool:
        weight = self._weigh(node, group)
        if len(group.sinks) >= MAX_STORES or not self._admit(group, weight):
            return False
        self._weights[node] = weight
        group.members[node] = index
        if is_anchor(node):
            group.anchors.append(node)
        self._settle(node, group)
        return True

    def _follow_members(self, node: Node) -> bool:
        if not isinstance(node.op, Pointwise | Cast | Bitcast | View) or not (
            found := self._member_operands(node)
        ):
            return False
        group, (operand, *_) = found
        index: Index | None = operand
        if isinstance(node.op, Expand):
            index = along_rows(node, operand, group)
        elif isinstance(node.op, View):
            index = node.op.result_index(operand, node.inputs[0].type.shape)
        return index is not None and self._join(node, group, index)

    # Anchors

    def _place_anchor(self, node: Node) -> None:
        if isinstance(node.op, Reduce) and self._reduce_again(node):
            return
        self._lighten(node)
        template = {Matmul: Template.MATMUL, Attention: Template.ATTENTION}.get(
            type(node.op), Template.REDUCTION
        )
        needs = Needs.of([self.needs[each] for each in node.inputs])
        for group in self._recent(template, node, needs):
            if is_sibling(node, group) and self._join(node, group, anchor_index(node, group)):
                return
        group = self._take_over_pointwise(node, needs) or self._open(template, node)
        group.template, group.weight = template, FusionCost()
        lay_out_loops(node, group)
        self._join(node, group, anchor_index(node, group))
        if template is Template.REDUCTION:
            self._offer_shared_operands(node, group)

    def _reduce_again(self, node: Node) -> bool:
        """Joins a reduction along the same rows as its operand's group: the sum after a softmax's max."""
        assert isinstance(node.op, Reduce)
        if not (found := self._member_operands(node)):
            return False
        group, (index,) = found
        if not isinstance(group.anchors[0].op, Reduce) or len(group.anchors) >= MAX_REDUCTIONS:
            return False
        (row,), shape, axes = group.inner, node.inputs[0].type.shape, node.op.axes
        kept = tuple(i for axis, i in enumerate(index) if axis not in axes)
        along = flatten([index[axis] for axis in axes], [shape[axis] for axis in axes])
        fits = along == row and not any(row in variables(i) for i in kept)
        fits = fits and product([shape[axis] for axis in axes]) == row.extent
        return fits and (node.op.kind not in POSITIONAL or len(axes) == 1) and self._join(node, group, kept)

    def _take_over_pointwise(self, node: Node, needs: Needs) -> Group | None:
        """Lets a reduction store its own pointwise operands, such as the residual sum before a norm."""
        if not isinstance(node.op, Reduce) or needs.any < 0:
            return None
        group, count = self.groups[needs.any], node.inputs[0].type.numel
        fits = (
            group.template is Template.POINTWISE and group.device == node.device and needs.can_run_in(group)
        )
        plain = all(root.type.numel == count and not isinstance(root.op, Scatter) for root in group.roots)
        return group if fits and plain and group.weight.size < 0.5 else None

    def _offer_shared_operands(self, node: Node, group: Group) -> None:
        """Lets the group store a value on the way in, if later kernels would find it dear to recompute."""
        count, pending, seen = node.inputs[0].type.numel, list(node.inputs), set()
        while pending:
            operand = pending.pop()
            if operand in seen or operand in self.home or is_fixed(operand) or operand.type.numel != count:
                continue
            seen.add(operand)
            loads = self._weights[operand].loads
            traffic = sum(
                min(upper(each.type.nbytes), upper(count) * each.type.dtype.itemsize) for each, _ in loads
            )
            shared = len(self.graph.users[operand]) > 1 and not is_transparent(operand)
            if shared and traffic > 2 * upper(operand.type.nbytes):
                group.roots.append(operand)
                self.home[operand] = group
                self._weights[operand] = FusionCost.of_stored(operand)
            elif isinstance(operand.op, Pointwise) or is_transparent(operand):
                pending += operand.inputs


def _squeezed(shape: Index) -> Index:
    return tuple(size for size in shape if size != 1)
