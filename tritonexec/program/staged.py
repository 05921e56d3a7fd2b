"""A program of several stages, for a graph whose sizes, branches or loops depend on values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tritonexec.compiler.staging import split
from tritonexec.errors import UnsupportedError
from tritonexec.ir.family import GraphFamily
from tritonexec.ir.graph import Graph
from tritonexec.ir.primitives.control import all_measures
from tritonexec.ir.signature import CallSignature
from tritonexec.ir.size_choices import size_choices
from tritonexec.ir.symbolic.algebra import substitute
from tritonexec.ir.symbolic.expr import Dim, Symbol, upper, variables_of
from tritonexec.options import Options
from tritonexec.pipeline import Pipeline
from tritonexec.plan import Plan
from tritonexec.program.ownership import Owner
from tritonexec.program.preparation import Prepared, prepare
from tritonexec.program.program import MAX_DEFAULT_PLANS, Program, SizeChoices, Sizes


def program_of(
    graph: Graph,
    options: Options,
    example: Sizes | None = None,
    fallback: GraphFamily | None = None,
    owner: Owner | None = None,
    siblings: Sequence[Prepared] = (),
) -> Program:
    whole = split(graph)
    if isinstance(whole, Graph):
        return Program(prepare(whole, options, owner, siblings), options, example, fallback)
    folders = (options.dump and f"{options.dump}/stage_{at}" for at, _ in enumerate(whole.stages()))

    def compiled(stage: Graph) -> Program:
        own = dataclasses.replace(options, dump=next(folders))
        return Program(prepare(stage, own, owner, siblings), own)

    bounds = {each.symbol: each.bound for each in all_measures(graph)}
    program = StagedProgram(whole.map(compiled), graph.calling, bounds, options, example, fallback)
    if not siblings:  # A later case's graph has copies of the weights.
        program.source = graph
    return program


class StagedProgram(Program):
    """Its own `graph` has only the inputs. `pipeline` has a program for each stage."""

    pipeline: Pipeline

    def __init__(
        self,
        pipeline: Pipeline,
        calling: CallSignature | None,
        bounds: Mapping[Symbol, Dim | None],
        options: Options,
        example: Sizes | None = None,
        fallback: GraphFamily | None = None,
    ) -> None:
        """`bounds` has each measured size, and the most that it can be in terms of earlier ones."""
        self.pipeline, self.bounds = pipeline, bounds
        last, count = self.own_parts()[-1], len(pipeline.operands)
        signature = Graph(last.prepared.optimised.inputs[:count], (), calling=calling)
        super().__init__(Prepared(signature, signature), options, example, fallback)
        declared, self.inputs = self.declared_inputs, last.inputs[:count]
        pairs = zip(self.inputs, declared)
        self.declared_inputs = (
            tuple(dataclasses.replace(a, type=b.type) for a, b in pairs) if fallback else self.inputs
        )
        self.outputs, self.output_names = last.outputs, last.output_names
        for stage in self.own_parts():
            for name, state in stage.states.items():
                if self.states.setdefault(name, state)[1] != state[1]:
                    raise UnsupportedError(
                        f"the state {name!r} is needed on two devices, before and after a wait"
                    )

    @property
    def plan(self) -> Plan:
        """The plan of the last stage."""
        return self.own_parts()[-1].plan

    def own_parts(self) -> list[Program]:
        return [stage.program for stage in self.pipeline.stages()]

    def size_names(self) -> list[str]:
        return [symbol.name for symbol in (*self.symbols, *self.bounds)]

    def _with_params(self, params: Mapping[str, Any], siblings: Sequence[Prepared]) -> tuple[Program, bool]:
        twins = {stage: stage.with_params(params, siblings) for stage in self.own_parts()}
        pipeline = self.pipeline.map(lambda stage: twins[stage][0])
        twin = StagedProgram(pipeline, self.calling, self.bounds, self.options, self.example)
        return twin, any(found for _, found in twins.values())

    def prebuild_own(self, sizes: SizeChoices) -> None:
        """A measured size that is left out gets every bucket up to its bound, where that takes few plans."""
        self._check_names(sizes)
        named: dict[str, Sequence[int]] = {name: [size] for name, size in self.usual_sizes().items()}
        named |= {name: size_choices(Symbol(name), each) for name, each in sizes.items()}
        whole = dict(named)
        for symbol, bound in self.bounds.items():
            if symbol.name not in named and bound is not None:
                known = (each for each in variables_of(Symbol, bound) if each.name in whole)
                most = upper(substitute(bound, {each: whole[each.name][-1] for each in known}))
                whole |= {symbol.name: range(symbol.lo, max(most, symbol.lo) + 1)} if most < math.inf else {}
        for stage in self.own_parts():
            few, every = ({s.name: x[s.name] for s in stage.symbols if s.name in x} for x in (named, whole))
            stage.prebuild(
                every if stage.count_plans(every) <= max(MAX_DEFAULT_PLANS, stage.count_plans(few)) else few
            )
