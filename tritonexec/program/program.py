"""A compiled graph: its weights, and a plan for each bucket of sizes and layout that it has served."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import torch

from tritonexec import compiler
from tritonexec.errors import BindingError, Error
from tritonexec.ir.family import GraphFamily
from tritonexec.ir.graph import Constant, Graph, Input, State
from tritonexec.ir.size_choices import check_choices
from tritonexec.ir.specialise import with_sizes
from tritonexec.options import Options
from tritonexec.pipeline import Pipeline
from tritonexec.plan import Layout, Plan, Port
from tritonexec.program.buckets import Variant, buckets_among, samples_around, variant_for
from tritonexec.program.preparation import Prepared, with_weights
from tritonexec.program.replacements import match_weights
from tritonexec.runtime.shapes import Shape, solve_sizes
from tritonexec.utils.host import on_host
from tritonexec.utils.lru import LruCache
from tritonexec.utils.reporting import only_our_errors, warn

if TYPE_CHECKING:
    from tritonexec.program.cases import Cases

MAX_PLANS = 64
MAX_DEFAULT_PLANS = 24

_WITHOUT_RECIPE = (
    "load_params cannot replace the weights of a program from a file or a pickle of version 1, which does "
    "not say how they were prepared. Compile or build it again"
)

Sizes = Mapping[str, int]
SizeChoices = Mapping[str, int | Iterable[int]]


class Program:
    """What executors run. It holds no device memory and no bindings, and any thread may use it.

    `tx.build` makes one, and every executor has one as `.program`.
    """

    pipeline: Pipeline | None = None

    def __init__(
        self,
        prepared: Prepared | GraphFamily,
        options: Options,
        example: Sizes | None = None,
        fallback: GraphFamily | None = None,
    ) -> None:
        self.options = options
        self.example = dict(example or {})
        self.family = prepared if isinstance(prepared, GraphFamily) else None
        self.prepared = prepared if isinstance(prepared, Prepared) else _signature_of(prepared)
        self.source: Graph | GraphFamily = self.family or self.prepared.source
        self.graph = graph = compiler.place(self.prepared.optimised, options)
        self.symbols = graph.symbols
        self.calling = graph.calling
        self.cases: Cases | None = None
        if family := self.family or fallback:
            from tritonexec.program import cases, traced_cases

            self.cases = (traced_cases.TracedCases if graph.calling else cases.Cases)(family, options)
        self.value_inputs = self.family.value_inputs if self.family else ()

        mutated = {update.target for update in graph.updates}
        self.inputs = tuple(
            Port(node.op.name, node.type, str(node.device), node in mutated)
            for node in graph.inputs
            if isinstance(node.op, Input)
        )
        self.declared_inputs = self.inputs
        if fallback:
            pairs = zip(self.inputs, fallback.inputs)
            self.declared_inputs = tuple(dataclasses.replace(port, type=node.type) for port, node in pairs)
        self.outputs = tuple(Port(each.name, each.node.type, str(each.node.device)) for each in graph.outputs)
        self.output_names = self.family.output_names if self.family else tuple(p.name for p in self.outputs)
        self.states: dict[str, tuple[torch.Tensor, str]] = {
            node.op.name: (node.op.tensor, str(node.device))
            for node in graph.nodes
            if isinstance(node.op, State)
        }

        self.variants: LruCache[Variant, Plan] = LruCache(MAX_PLANS)
        self._gapped: LruCache[Variant, Variant] = LruCache(MAX_PLANS)

    @property
    def parts(self) -> list[Program]:
        """The programs of one graph each that this one consists of."""
        members = [part for _, member in (self.cases.items() if self.cases else ()) for part in member.parts]
        return [*members, *self.own_parts()]

    @property
    def plans(self) -> list[Plan]:
        """The plans built so far and still kept, the most recently used last."""
        return [plan for part in self.parts for _, plan in part.variants.items()]

    @property
    def plan(self) -> Plan:
        """The plan for dense tensors. Where sizes vary, it is the one used last, or else the example's."""
        if (self.symbols or self.family) and (plans := self.plans):
            return plans[-1]
        if self.family:
            raise Error(f"there is no plan before the first call: {self.family}")
        return self._dense_plan(self.usual_sizes())

    def plan_for(self, sizes: Sizes, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Plan:
        """The plan for a call at `sizes` on tensors with these layouts. It is compiled if need be."""
        self.check_sizes(sizes)
        variant = self._variant(sizes, inputs, outputs)
        return self.variants.get_or_make(variant, lambda: self._compile(variant))

    def check_sizes(self, sizes: Sizes) -> None:
        for symbol in self.symbols:
            if symbol.name not in sizes or not symbol.lo <= sizes[symbol.name] <= symbol.hi:
                found = sizes.get(symbol.name, "nothing")
                raise BindingError(f"the size {symbol} must be from {symbol.lo} to {symbol.hi}, got {found}")
        if self.calling:
            self.calling.check_sizes(sizes)
        for rule in self.prepared.rules:
            rule.check(sizes)

    def refusal_of(self, shapes: Sequence[Shape]) -> BindingError | None:
        """Why the program's own graph cannot take inputs of these shapes, if it cannot."""
        try:
            self.check_sizes(solve_sizes(self.inputs, shapes))
        except BindingError as error:
            return error
        return None

    def usual_sizes(self, given: Sizes | None = None) -> dict[str, int]:
        """`given`, completed from the example, and then by small round sizes that the graph accepts."""
        self._check_names(given or {})
        known = {**self.example, **(given or {})}
        guesses = [
            {s.name: known.get(s.name, max(s.lo, min(guess, s.hi))) for s in self.symbols}
            for guess in (2, 1, *(1 << power for power in range(2, 12)))
        ]
        return next(filter(self._accepts, guesses), guesses[0])

    def prebuild(self, sizes: SizeChoices | None = None) -> None:
        """Builds the plans for dense tensors at `sizes`, as in `{"batch": 1, "length": range(1, 513)}`.

        A size that is left out has its value in the example. Buckets that the graph cannot take are skipped.
        """
        check_choices(sizes)
        if self.cases is None:
            self.prebuild_own(sizes or {})
        elif self.family:
            self.cases.prebuild(sizes or {})
        else:
            self.cases.prebuild_beside(self, sizes or {})

    def prebuild_usual(self) -> None:
        """Builds for every size in range if that takes few plans, and else for the example's sizes."""
        bounded = not self.family and all(symbol.hi < math.inf for symbol in self.symbols)
        ranges = {s.name: range(min(max(s.lo, 1), s.hi), s.hi + 1) for s in self.symbols} if bounded else {}
        self.prebuild(ranges if self.count_plans(ranges) <= MAX_DEFAULT_PLANS else {})

    def prebuild_fixed(self) -> None:
        """Builds the plans that depend on no size."""
        for part in self.own_parts():
            if not part.symbols:
                part.prebuild_own({})

    def count_plans(self, sizes: SizeChoices) -> int:
        named = (symbol for symbol in self.symbols if symbol.name in sizes)
        return math.prod(len(buckets_among(symbol, sizes[symbol.name])) for symbol in named)

    def has_sizes(self, sizes: object) -> bool:
        return isinstance(sizes, Mapping) and set(sizes) <= set(self.size_names())

    def with_params(
        self, params: Mapping[str, Any], siblings: Sequence[Prepared] = ()
    ) -> tuple[Program, bool]:
        """A program with these weights in place of its own, and whether any of the names was a weight's.

        It keeps the plans, and so the kernels, of each graph that the passes leave as it was. It shares the
        weights that `siblings` have too.
        """
        if not isinstance(params, Mapping):
            raise BindingError(f"expected weights by name, got a {type(params).__name__}")
        twin, found = (copy.copy(self), False) if self.family else self._with_params(params, siblings)
        if self.cases:
            cases, found_there = self.cases.with_params(params, twin)
            twin, found = copy.copy(twin), found or found_there
            twin.cases, twin.declared_inputs = cases, twin.inputs if self.family else self.declared_inputs
        return (twin, True) if found else (self, False)

    @only_our_errors("preparing the weights")
    @on_host()
    def _with_params(self, params: Mapping[str, Any], siblings: Sequence[Prepared]) -> tuple[Program, bool]:
        if self.prepared.recipe is None:
            if any(isinstance(node.op, Constant) for node in self.graph.nodes):
                warn(_WITHOUT_RECIPE)
                return self, True
            return self, False
        recipe = self.prepared.recipe()
        weights, found = match_weights(params, recipe.types, recipe.names)
        if not weights:
            return self, found
        prepared, is_same_graph = with_weights(self.prepared, recipe, weights, self.options, siblings)
        twin = Program(prepared, self.options, self.example)
        for variant, plan in self.variants.items() if is_same_graph else ():
            twin.variants.put(variant, twin._with_own_constants(variant, plan))
        twin.prebuild_fixed()
        return twin, True

    def _with_own_constants(self, variant: Variant, plan: Plan) -> Plan:
        tensors: dict[int | str, torch.Tensor] = {
            node.op.name: node.op.tensor for node in self.graph.nodes if isinstance(node.op, Constant)
        }
        if any(buffer.key not in tensors for buffer in plan.constants):  # Legalising has derived one.
            tensors = compiler.plan_constants(with_sizes(self.graph, dict(variant.sizes)), self.options)
        return dataclasses.replace(plan, constants={buffer: tensors[buffer.key] for buffer in plan.constants})

    def own_parts(self) -> list[Program]:
        return [] if self.family else [self]

    def size_names(self) -> list[str]:
        return [symbol.name for symbol in self.symbols]

    def prebuild_own(self, sizes: SizeChoices) -> None:
        choices = self._choices(sizes)
        if (count := math.prod(map(len, choices.values()))) > MAX_PLANS:
            raise Error(f"these sizes need {count} plans, and a program keeps at most {MAX_PLANS}")
        wanted = [dict(zip(choices, values)) for values in itertools.product(*choices.values())]
        possible = [each for each in wanted if any(map(self._accepts, samples_around(self.symbols, each)))]
        if not possible:
            self.check_sizes(wanted[0])
        for each in possible:
            self._dense_plan(each)

    @only_our_errors("compiling")
    @on_host()
    def specialised(self, tensors: Sequence[torch.Tensor]) -> Program:
        """The program for a call on `tensors`, where the graph itself depends on them."""
        if self.cases is None:
            return self
        if self.family:
            return self.cases.program_for(self.cases.family.specialise(tensors))
        return self.cases.fallback_for(self, tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained file, which `tx.load` opens."""
        from tritonexec.program.saved.contents import save_program

        save_program(self, path)

    def __copy__(self) -> Self:
        """Without this, a copy would go through `__reduce__`, and hold every weight again."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        from tritonexec.program.saved.contents import reduce_program

        return reduce_program(self)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port.type}" for port in self.inputs)
        return f"<Program ({inputs}) -> ({', '.join(self.output_names)}) on {self.options.device}>"

    def _variant(self, sizes: Sizes, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Variant:
        """A padded stride is assumed constant, until two calls show that its padding is what stays fixed."""
        tensors = [
            [(port.type.shape, layout) for port, layout in zip(ports, layouts, strict=True)]
            for ports, layouts in ((self.inputs, inputs), (self.outputs, outputs))
        ]
        fixed = variant_for(self.symbols, sizes, tensors[0], tensors[1])
        if self.variants.get(fixed) is not None:
            return fixed
        gapped = variant_for(self.symbols, sizes, tensors[0], tensors[1], keep_gaps=True)
        return fixed if self._gapped.get_or_make(gapped, lambda: fixed) == fixed else gapped

    def _dense_plan(self, sizes: Sizes) -> Plan:
        """The plan for the bucket of `sizes`, which need not be sizes that the graph accepts."""
        inputs, outputs = ([(p.type.shape, Layout()) for p in ports] for ports in (self.inputs, self.outputs))
        variant = variant_for(self.symbols, sizes, inputs, outputs)
        return self.variants.get_or_make(variant, lambda: self._compile(variant))

    @only_our_errors("compiling")
    @on_host()
    def _compile(self, variant: Variant) -> Plan:
        graph = with_sizes(self.graph, dict(variant.sizes))
        return compiler.compile_plan(graph, self.options, variant.inputs, variant.outputs)

    def _accepts(self, sizes: Sizes) -> bool:
        try:
            self.check_sizes(sizes)
        except BindingError:
            return False
        return True

    def _check_names(self, sizes: object) -> None:
        if not self.has_sizes(sizes):
            raise Error(f"the program's dynamic sizes are {self.size_names()}, got {sizes!r}")

    def _choices(self, sizes: SizeChoices) -> dict[str, list[int]]:
        """For each symbol, one size in each of the buckets asked for."""
        self._check_names(sizes)
        usual = self.usual_sizes()
        return {
            each.name: buckets_among(each, sizes.get(each.name, usual[each.name])) for each in self.symbols
        }


def _signature_of(family: GraphFamily) -> Prepared:
    """A graph that has the family's inputs and computes nothing."""
    graph = Graph(family.inputs, ())
    return Prepared(graph, graph)
