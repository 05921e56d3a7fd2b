"""The cases of a torch source: further traces, for the sizes at which the first one does not hold.

They use the first program's state, and its copy of each weight that they prepare in the same way.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from tritonexec.errors import BindingError, Error, GraphError, UnsupportedError
from tritonexec.ir.family import GraphFamily, Member
from tritonexec.ir.graph import Graph
from tritonexec.ir.size_choices import size_choices, within
from tritonexec.ir.symbolic.algebra import evaluate
from tritonexec.ir.symbolic.expr import Symbol
from tritonexec.ir.types import TensorType
from tritonexec.options import Options
from tritonexec.program.buckets import bucket_of, buckets_among
from tritonexec.program.cases import Cases
from tritonexec.program.ownership import Owner, with_state
from tritonexec.program.preparation import Prepared, recipes_of
from tritonexec.program.program import Program, SizeChoices
from tritonexec.program.recipes import estimated_in, weights_in
from tritonexec.program.replacements import match_weights
from tritonexec.program.staged import program_of
from tritonexec.runtime.shapes import Shape, solve_sizes
from tritonexec.utils.host import on_host
from tritonexec.utils.lru import LruCache
from tritonexec.utils.reporting import listed, only_our_errors, warn

MAX_FAILURES_KEPT = 64
# Building ahead looks at this many combinations of sizes, and stops after this many traces or failed ones.
MAX_SAMPLES = 1 << 14
MAX_TRACES = 16
MAX_FAILURES = 3

Shapes = tuple[Shape, ...]


class TracedCases(Cases):
    """`first` is always the program that these are the cases of."""

    def __init__(self, family: GraphFamily, options: Options) -> None:
        super().__init__(dataclasses.replace(family, known=()), options)
        self._failures: LruCache[Shapes, str] = LruCache(MAX_FAILURES_KEPT)

    def fallback_for(self, first: Program, tensors: Sequence[torch.Tensor]) -> Program:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        if (refusal := first.refusal_of(shapes)) is None:
            return first
        solve_sizes(first.declared_inputs, shapes)
        try:
            return self._find(shapes) or self._trace(first, shapes)
        except BindingError as error:
            raise BindingError(f"{refusal}. {error}") from error

    def add(self, first: Program, member: Member) -> Program:
        """Prepares a case that was traced along with the first."""
        self.keep(member, program := self._program_of(first, member))
        return program

    @only_our_errors("building")
    @on_host()
    def prebuild_beside(self, first: Program, sizes: SizeChoices) -> None:
        declared = {symbol.name: symbol for symbol in Graph(self.family.inputs, ()).symbols}
        if not set(sizes) <= set(names := [*dict.fromkeys([*first.size_names(), *declared])]):
            raise Error(f"the program's dynamic sizes are {names}, got {sizes!r}")
        choices = {name: size_choices(declared.get(name, Symbol(name)), each) for name, each in sizes.items()}
        measured = {name: each for name, each in choices.items() if name not in declared}
        wanted: dict[tuple[Program, Any], dict[str, int]] = {}  # One call for each bucket of each case.
        is_first_needed, traces, failures = False, 0, list[BindingError]()
        for shapes in self._samples(
            first, {name: each for name, each in choices.items() if name in declared}
        ):
            if first.refusal_of(shapes) is None:
                is_first_needed = True
                continue
            program = self._find(shapes)
            if program is None and len(failures) < MAX_FAILURES and (traces := traces + 1) <= MAX_TRACES:
                try:
                    program = self.fallback_for(first, [torch.empty(each, device="meta") for each in shapes])
                except BindingError as error:
                    failures.append(error)
            if program is not None:
                own = solve_sizes(program.inputs, shapes)
                wanted[program, tuple(map(bucket_of, own.values()))] = own
        if failures and not wanted and not is_first_needed:
            raise failures[0]
        if traces > MAX_TRACES:
            warn(f"these sizes need over {MAX_TRACES} traces of the source: a saved program refuses the rest")
        for (program, _), own in wanted.items():
            program.prebuild_own(
                {**own, **{x: each for x, each in measured.items() if x in program.size_names()}}
            )
        if is_first_needed:
            narrowed = {
                each.name: within(each, choices[each.name]) for each in first.symbols if each.name in choices
            }
            first.prebuild_own(narrowed | measured)

    def with_params(self, params: Mapping[str, Any], first: Program) -> tuple[Cases, bool]:
        tracer, found = self.family.tracer, False
        if tracer:
            spare, names = tracer.weights()
            types = {name: TensorType(tuple(x.shape), x.dtype) for name, x in spare.items()}
            weights, found = match_weights(params, types, names)
            tracer = tracer.with_weights({name: each.clone() for name, each in weights.items()})
        twin = TracedCases(dataclasses.replace(self.family, tracer=tracer), self._options)
        for member, program in self.items():
            program, found_there = program.with_params(params, twin._prepared(first))
            twin._kept[member] = program
            found = found or found_there
        return twin, found

    def _find(self, shapes: Shapes) -> Program | None:
        return next((program for _, program in self.items() if program.refusal_of(shapes) is None), None)

    def _trace(self, first: Program, shapes: Shapes) -> Program:
        if (tracer := self.family.tracer) is None:
            raise BindingError(
                "The program has no source to trace again. Before saving or pickling it, name these sizes "
                "in `sizes`, or call its executor with them"
            )
        if (reason := self._failures.get(shapes)) is None:
            states = {name: tensor for name, (tensor, _) in first.states.items()}
            lent = weights_in(recipes := recipes_of(self._prepared(first))) | states
            try:
                member = tracer(shapes, lent)
                _check_baked(member, lent, {*states, *estimated_in(recipes)})
                return self._derived.put(member.signature(), self._program_of(first, member))
            except UnsupportedError as error:  # The caller may undo the cause.
                reason = f"{error}. Compile it again, with an example of these sizes"
            except (BindingError, GraphError) as error:
                reason = self._failures.put(shapes, str(error))
        raise BindingError(f"The source cannot be traced again at these sizes: {reason}")

    def _program_of(self, first: Program, member: Member) -> Program:
        options = dataclasses.replace(self._options, dump=None)
        graph, owner = with_state(member, first.states), Owner(member)
        program = program_of(graph, options, owner=owner, siblings=self._prepared(first))
        written = [name for name in program.states if name not in first.states]
        written += [
            own.name for own, port in zip(program.inputs, first.inputs) if own.mutated and not port.mutated
        ]
        if written:
            raise UnsupportedError(
                f"it then writes {listed(written)}, which it does not at the example's sizes"
            )
        return program

    def _prepared(self, first: Program) -> list[Prepared]:
        programs = [first, *(program for _, program in self.items())]
        return [part.prepared for program in programs for part in program.own_parts()]

    def _samples(self, first: Program, choices: Mapping[str, Sequence[int]]) -> Iterator[Shapes]:
        """The inputs' shapes at each combination of `choices`. Of too many, those at the ends of buckets."""
        most, usual = int(MAX_SAMPLES ** (1 / max(len(choices), 1))), first.usual_sizes()

        def some(name: str, sizes: Sequence[int]) -> Sequence[int]:
            if len(sizes) <= most:
                return sizes
            return sorted({*sizes[: most // 2], *buckets_among(Symbol(name), sizes), *sizes[-(most // 2) :]})

        for values in itertools.product(*itertools.starmap(some, choices.items())):
            named = dict(zip(choices, values))
            yield tuple(
                tuple(
                    named[size.name]
                    if isinstance(size, Symbol) and size.name in named
                    else evaluate(own, usual | named)
                    for size, own in zip(declared.type.shape, port.type.shape)
                )
                for declared, port in zip(first.declared_inputs, first.inputs)
            )


def _check_baked(member: Member, lent: Mapping[str, torch.Tensor], unreliable: Collection[str]) -> None:
    """A case whose shape depends on a weight's values needs those to be exact, and to stay."""
    baked = member.weight_names.baked
    if names := [x for x in baked if x in lent and (x in unreliable or not baked[x].cpu().equal(lent[x]))]:
        raise UnsupportedError(
            f"its Python code then reads {listed(names)}, which has been rounded or changes"
        )
