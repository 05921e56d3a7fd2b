"""Cuts a graph into ordinary ones wherever the host must read a size, take a branch or run a loop.

A value's depth is the count of such cuts that it waits for. Each stage computes only what the next cut needs,
so that the rest fuses with its later readers. All writes to state and to the caller's tensors are left to the
last stage, so the others can run without any effect.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from tritonexec.compiler.rewriting import rewrite
from tritonexec.ir.blame import node_label
from tritonexec.ir.graph import Graph, Input, Measure, Node, Origin, Output, State, Update, topological
from tritonexec.ir.primitives import Concat, Reshape, View
from tritonexec.ir.primitives.checks import require
from tritonexec.ir.primitives.control import Branch, Control, Loop
from tritonexec.ir.specialise import symbols_in, symbols_of_nodes
from tritonexec.ir.symbolic import guards
from tritonexec.ir.types import TensorType
from tritonexec.pipeline import Choose, Pipeline, Read, Repeat, Stage, Step


def split(graph: Graph) -> Graph | Pipeline:
    """The graph itself if it needs no cut. Else a pipeline whose last stage takes its inputs first."""
    if (
        not graph.measures
        and not graph.conditions
        and not any(isinstance(node.op, Control) for node in graph.nodes)
    ):
        return graph
    pipeline = _Splitter(graph, frozenset(each.name for each in graph.symbols), is_body=False).pipeline()
    if len(pipeline.steps) == 1 and not graph.conditions:  # Nothing uses the sizes that it measures.
        return dataclasses.replace(graph, measures=())
    return pipeline


class _Splitter:
    def __init__(self, graph: Graph, given: frozenset[str], is_body: bool) -> None:
        """`given` names the sizes that have values on entry."""
        self.graph, self.is_body = graph, is_body
        self.measures = {each.symbol.name: each for each in graph.measures}
        self.known = given.union(self.measures)
        self.needs = {node: _sizes_needed(node, graph.measures) for node in graph.nodes}
        self.depth: dict[Node, int] = {}
        self.varies: set[Node] = set()  # What depends on more than weights and sizes.
        for node in graph.nodes:
            self.depth[node] = max(
                [0, *(self.depth[each] for each in node.inputs), *map(self._size_depth, self.needs[node])]
            ) + isinstance(node.op, Control)
            if isinstance(node.op, Input | State | Control) or not self.varies.isdisjoint(node.inputs):
                self.varies.add(node)
        self.home = dict.fromkeys(graph.inputs, -1)  # The stage that stores each value for later ones.
        self.numbers = {node: position for position, node in enumerate(graph.inputs)}
        self.count = len(graph.inputs)

    def pipeline(self) -> Pipeline:
        graph, live = self.graph, self._live()
        counted = [each for each in live if isinstance(each, Measure) and each.axis is None]
        calls: dict[tuple[object, ...], list[Node]] = {}
        for node in graph.nodes:
            if isinstance(node.op, Control) and node in live:
                calls.setdefault((node.op.call, node.inputs), []).append(node)
                self.home[node] = -1
        last = max(
            [
                0,
                *(self._size_depth(m.symbol.name) for m in counted),
                *(self.depth[n[0]] for n in calls.values()),
            ]
        )

        cuts = []
        for depth in range(last):
            measured = [each for each in counted if self.depth[each.node] == depth]
            called = [nodes for nodes in calls.values() if self.depth[nodes[0]] == depth + 1]
            cuts.append((_vector([each.node for each in measured]), measured, called))
        roots = [
            [*vector, *(x for nodes in called for x in self._passed(nodes[0]))] for vector, _, called in cuts
        ]
        roots.append([*(each.node for each in graph.outputs), *(each.value for each in graph.updates)])
        stored = self._stored_by_stage(roots)

        steps: list[Step] = []
        for depth, (vector, measured, called) in enumerate(cuts):
            steps += self._stage(depth, stored[depth])
            steps += [Read(self.numbers[each], tuple(m.symbol for m in measured)) for each in vector]
            steps += map(self._call, called)
        if self.is_body:
            steps += self._stage(last, stored[last])
            results = tuple(self.numbers[each.node] for each in graph.outputs)
        else:
            steps.append(self._outline(last, graph.outputs, graph.updates, graph.inputs))
            results = ()
        return Pipeline(tuple(node.type for node in graph.inputs), tuple(steps), results, graph.conditions)

    def _size_depth(self, name: str) -> int:
        require(name in self.known, f"the graph uses the size {name}, which no input has")
        if (measure := self.measures.get(name)) is None:
            return 0
        if isinstance(measure.node.op, Input) and measure.axis is not None:
            return 0
        require(measure.node in self.depth, f"the size {name} is used before it is measured")
        return self.depth[measure.node] + (measure.axis is None)

    def _live(self) -> dict[Node | Measure, None]:
        """The nodes and the measures that the results depend on."""
        names = (name for rule in self.graph.conditions for name in sorted(guards.names_in(rule.condition)))
        waiting: list[Node | Measure] = [self.measures[name] for name in names if name in self.measures]
        waiting += [*(each.node for each in self.graph.outputs), *(each.value for each in self.graph.updates)]
        live: dict[Node | Measure, None] = {}
        for each in waiting:
            if each not in live:
                live[each] = None
                if isinstance(each, Measure):
                    waiting.append(each.node)
                else:
                    waiting += [
                        *each.inputs,
                        *(self.measures[n] for n in self.needs[each] if n in self.measures),
                    ]
        return live

    def _stored_by_stage(self, roots: Sequence[Sequence[Node]]) -> list[list[Node]]:
        """What each stage stores: its roots, and the values on its way that later stages read."""
        stored: list[dict[Node, None]] = [{} for _ in roots]
        for depth, wanted in enumerate(roots):
            inside, outside = self._cone(wanted, depth)
            for node in inside:
                # A view or a function of weights costs a later stage less to repeat than to load.
                if node in self.varies and node.inputs and not isinstance(node.op, View):
                    self.home[node] = depth
            stored[depth] |= {node: None for node in wanted if node not in outside}
            for node in outside:
                if self.home[node] >= 0:
                    stored[self.home[node]][node] = None
        return [list(each) for each in stored]

    def _cone(self, roots: Iterable[Node], depth: int) -> tuple[list[Node], dict[Node, None]]:
        """The nodes that a stage computes on its way to `roots`, in order, and those that it is given."""
        given: dict[Node, None] = {}

        def operands(node: Node) -> Sequence[Node]:
            if self.home.get(node, depth) < depth:
                given[node] = None
                return ()
            return node.inputs

        return [node for node in topological(roots, operands) if node not in given], given

    def _stage(self, depth: int, results: Sequence[Node]) -> list[Step]:
        if not results:
            return []
        stage = self._outline(depth, [Output(node.origin.name, node) for node in results], (), ())
        writes = self._new_numbers(len(results))
        self.numbers |= zip(results, writes)
        return [dataclasses.replace(stage, writes=writes)]

    def _outline(
        self, depth: int, outputs: Sequence[Output], updates: Sequence[Update], first: Sequence[Node]
    ) -> Stage:
        """A graph of its own for these results. Its inputs begin with `first`."""
        changes = (node for each in updates for node in (each.target, each.value))
        inside, given = self._cone([*(each.node for each in outputs), *changes], depth)
        new = {node: node for node in first}
        for node in given:
            new.setdefault(
                node, _input(f"tritonexec.{self.numbers[node]}", node.type, node.origin, node.device)
            )
        inputs, reads = list(new.values()), tuple(self.numbers[node] for node in new)
        for node in inside:
            new[node] = node.rewired(new)

        shown = {size for node in inputs for size in node.type.shape}
        used = symbols_of_nodes(new.values())
        hidden = [symbol for symbol in used if symbol not in shown]
        for symbol in hidden:
            name = f"tritonexec.{symbol.name}"
            inputs.append(_input(name, TensorType((0, symbol), torch.uint8), Origin(name, "size"), None))
        graph = Graph(
            tuple(inputs),
            tuple(Output(each.name, new[each.node]) for each in outputs),
            tuple(Update(new[each.target], new[each.value]) for each in updates),
            weight_names=self.graph.weight_names,
        )
        return Stage(graph, reads, tuple(symbol.name for symbol in hidden), ())

    def _passed(self, call: Node) -> list[Node]:
        return [x for at, x in enumerate(call.inputs) if not self._moves_inside(call, at)]

    def _moves_inside(self, call: Node, position: int) -> bool:
        """Weights go into the body, where its passes can merge, fold and lay them out."""
        is_carried = isinstance(call.op, Loop) and position < call.op.carried
        return call.inputs[position] not in self.varies and not is_carried

    def _call(self, nodes: Sequence[Node]) -> Step:
        call, op = nodes[0], nodes[0].op
        assert isinstance(op, Control)

        def body(graph: Graph) -> Pipeline:
            moved = {x: call.inputs[at] for at, x in enumerate(graph.inputs) if self._moves_inside(call, at)}
            whole = rewrite(graph, lambda node, _: moved.get(node))
            inputs = tuple(new for old, new in zip(graph.inputs, whole.inputs) if old not in moved)
            whole = dataclasses.replace(whole, inputs=inputs, weight_names=self.graph.weight_names)
            return _Splitter(whole, self.known, is_body=True).pipeline()

        writes = self._new_numbers(len(op.results))
        self.numbers |= {node: writes[node.op.result] for node in nodes}  # type: ignore[attr-defined]
        reads = tuple(self.numbers[each] for each in self._passed(call))
        common = node_label(call.origin.name, call.origin.op), reads, writes, op.results
        if isinstance(op, Loop):
            return Repeat(*common, op.count, body(op.body), op.carried, op.conditional)
        assert isinstance(op, Branch)
        then, otherwise = (each if isinstance(each, str) else body(each) for each in (op.then, op.otherwise))
        return Choose(*common, op.condition, then, otherwise)

    def _new_numbers(self, count: int) -> tuple[int, ...]:
        self.count += count
        return tuple(range(self.count - count, self.count))


def _sizes_needed(node: Node, measures: Sequence[Measure]) -> list[str]:
    """The names of the sizes that must have values before `node` is computed."""
    if not isinstance(node.op, Control):
        return [symbol.name for symbol in symbols_in((node.op, node.type))]
    names = {symbol.name for symbol in symbols_in(node.op)}
    for body in node.op.bodies:
        inner = {name for each in body.nodes for name in _sizes_needed(each, body.measures)}
        inner.update(*(guards.names_in(rule.condition) for rule in body.conditions))
        names |= inner - {each.symbol.name for each in body.measures}
    own = (
        each for each in measures if isinstance(each.node.op, Control) and each.node.op.call == node.op.call
    )
    return sorted(names - {each.symbol.name for each in own if each.axis is not None})


def _vector(scalars: Sequence[Node]) -> list[Node]:
    """One tensor that holds them all, so that one copy brings them to the host. No tensor for none."""
    rows = [each.derive(Reshape((1,)), each) for each in scalars]
    return rows if len(rows) < 2 else [rows[0].derive(Concat(0), *rows)]


def _input(name: str, kind: TensorType, origin: Origin, device: str | None) -> Node:
    return Node.make(Input(name, kind), [], origin, device)
