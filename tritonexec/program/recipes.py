"""How a program gets its source graph back, to optimise it again with new weights.

It keeps no second copy of a weight that it has merged, transposed, folded or rounded. It works the value out
from what it does hold.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from tritonexec.compiler.passes.constants import Ledger
from tritonexec.compiler.rewriting import behind_views, replay, rewrite
from tritonexec.ir.graph import Constant, Graph, Input, Node, Op, Output, Stored, WeightNames, topological
from tritonexec.ir.primitives import Cast, Pointwise
from tritonexec.ir.primitives.quantised import Quantised
from tritonexec.ir.primitives.reference import walk_nodes
from tritonexec.ir.symbolic.indices import stride_order
from tritonexec.ir.types import TensorType

Weights = Mapping[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Recipe:
    template: Graph  # The source, with one more input in place of each weight.
    values: Graph  # An output for each of those, under the weight's name.
    strides: Mapping[str, Sequence[int]]  # Of the weights that the source has in another order of axes.
    names: WeightNames
    stored: frozenset[str]  # What the passes stored, as opposed to replacing it with a formula.

    @property
    def types(self) -> dict[str, TensorType]:
        return {each.name: each.node.type for each in self.values.outputs}

    def source(self, given: Weights) -> tuple[Graph, list[Node]]:
        """The source with the `given` weights in place of its own, and the node of each weight."""
        weights = self.values.outputs
        places = self.template.inputs[len(self.template.inputs) - len(weights) :]
        old = {
            each.name: behind_views(each.node, each.node.device) for each in weights if each.name not in given
        }
        # A quantised weight keeps its codes, since rounding its values again could change them.
        quantised = {name: pair for name, pair in old.items() if isinstance(pair[0].op, Quantised)}
        wanted = [each.node for each in weights if each.name in old and each.name not in quantised]
        known = _evaluate([*wanted, *(part for node, _ in quantised.values() for part in node.inputs)])

        def weight(place: Node, name: str, value: Node) -> Node:
            if name in quantised:
                node, views = quantised[name]
                parts = (
                    place.derive(Constant(f"{name} part {at}", known[x])) for at, x in enumerate(node.inputs)
                )
                return replay(views, place.derive(node.op, *parts))
            tensor = given[name] if name in given else known[value]
            return place.derive(Constant(name, _laid_out(tensor, self.strides.get(name))))

        new = {place: weight(place, each.name, each.node) for place, each in zip(places, weights)}
        graph = rewrite(self.template, lambda node, _: new.get(node))
        inputs = graph.inputs[: len(graph.inputs) - len(weights)]
        return dataclasses.replace(graph, inputs=inputs, weight_names=self.names), list(new.values())

    def borrowing(self, lenders: Sequence[Recipe]) -> Recipe:
        """This recipe, with each weight from one of `lenders` if they have it. Quantised codes then agree."""
        lent = {(x.name, x.node.type): x for each in reversed(lenders) for x in each.values.outputs}
        outputs = tuple(lent.get((each.name, each.node.type), each) for each in self.values.outputs)
        stored = self.stored.union(*(each.stored for each in lenders))
        return dataclasses.replace(self, values=Graph((), outputs), stored=stored)

    def updated(self, weights: Sequence[Node], optimised: Graph, ledger: Ledger) -> Recipe:
        """The recipe after the passes have made `optimised` of a source that has these nodes for weights."""
        values = zip(self.values.outputs, _recovered(weights, optimised, ledger.successors))
        outputs = tuple(Output(each.name, node) for each, node in values)
        return dataclasses.replace(self, values=Graph((), outputs), stored=frozenset(ledger.stored))


def recipe_for(source: Graph, optimised: Graph, ledger: Ledger) -> Recipe:
    weights = {node: node.op for node in source.nodes if isinstance(node.op, Constant)}
    places = {
        node: node.derive(Input(f"tritonexec.weight{at}", node.type)) for at, node in enumerate(weights)
    }
    template = rewrite(source, lambda node, _: places.get(node))
    template = Graph((*template.inputs, *places.values()), template.outputs, template.updates)
    strides = {op.name: op.tensor.stride() for op in weights.values() if _is_permuted(op.tensor)}
    baked = {name: tensor.detach().to("cpu", copy=True) for name, tensor in source.weight_names.baked.items()}
    values = Graph((), tuple(Output(op.name, node) for node, op in weights.items()))
    names = WeightNames(source.weight_names.aliases, baked)
    return Recipe(template, values, strides, names, frozenset()).updated(list(weights), optimised, ledger)


def weights_in(recipes: Sequence[Recipe]) -> dict[str, torch.Tensor]:
    """A source's weights by name, worked out from what its programs hold."""
    nodes = {x.name: x.node for each in reversed(recipes) for x in each.values.outputs}
    baked, known = (
        {name: x for each in recipes for name, x in each.names.baked.items()},
        _evaluate([*nodes.values()]),
    )
    return baked | {name: known[node] for name, node in nodes.items()}


def estimated_in(recipes: Sequence[Recipe]) -> set[str]:
    """The weights of which `weights_in` has only a close value, since they were rounded or folded."""

    def is_inexact(node: Node) -> bool:
        return node.type.dtype.is_floating_point and isinstance(node.op, Quantised | Cast | Pointwise)

    outputs = (output for each in recipes for output in each.values.outputs)
    return {each.name for each in outputs if any(map(is_inexact, topological([each.node])))}


def with_constants_of(new: Graph, old: Graph) -> Graph | None:
    """`old` with the tensors of `new`, if the two differ in nothing else."""
    if len(new.nodes) != len(old.nodes):
        return None
    twins = dict(zip(old.nodes, new.nodes))
    for a, b in twins.items():
        is_same_op = type(a.op) is type(b.op) if isinstance(a.op, Stored) else a.op == b.op
        if not is_same_op or (a.type, a.device, tuple(map(twins.get, a.inputs))) != (
            b.type,
            b.device,
            b.inputs,
        ):
            return None
    results = [[*(each.node for each in x.outputs), *(each.value for each in x.updates)] for x in (old, new)]
    tensors: dict[str, torch.Tensor] = {}

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        op, twin = node.op, twins[node].op
        if isinstance(op, Constant) and isinstance(twin, Constant):
            op = Constant(op.name, tensors.setdefault(op.name, twin.tensor))
        return dataclasses.replace(node, op=op, inputs=inputs)

    return old.map(rebuild) if [twins[each] for each in results[0]] == results[1] else None


def _recovered(roots: Sequence[Node], optimised: Graph, successors: Mapping[Op, Node]) -> list[Node]:
    """`roots` in terms of the constants of `optimised`, and of those that no pass has left a way back to."""
    held = {node.op for node in optimised.nodes if isinstance(node.op, Constant)}

    def successor(node: Node) -> Node | None:
        return successors.get(node.op) if isinstance(node.op, Constant) and node.op not in held else None

    new: dict[Node, Node] = {}
    for node in topological(roots, lambda node: [later] if (later := successor(node)) else node.inputs):
        later = successor(node)
        new[node] = new[later] if later else node.rewired(new)
    return [new[each] for each in roots]


def _evaluate(nodes: Sequence[Node]) -> dict[Node, torch.Tensor]:
    wanted, values = set(nodes), walk_nodes(topological(nodes), lambda node, xs: node.op.evaluate(*xs))
    return {node: value for node, value in values if node in wanted}


def _is_permuted(tensor: torch.Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.permute(stride_order(tensor.stride())).is_contiguous()


def _laid_out(tensor: torch.Tensor, strides: Sequence[int] | None) -> torch.Tensor:
    """In the order that the source had, on which the passes' results depend."""
    if strides is None:
        return tensor.contiguous()
    if tensor.stride() == tuple(strides):
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype).copy_(tensor)
