"""What is done to a graph once per program, before any plan: optimising, and owning its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from tritonexec.compiler import optimise
from tritonexec.compiler.passes.constants import Ledger, noting
from tritonexec.ir.graph import Constant, Graph, Output
from tritonexec.ir.size_rules import size_rules
from tritonexec.ir.symbolic.guards import SizeRule
from tritonexec.options import Options
from tritonexec.program.ownership import Owner, download
from tritonexec.program.recipes import Recipe, Weights, recipe_for, with_constants_of
from tritonexec.utils.host import on_host


@dataclass(frozen=True)
class Prepared:
    """A program's graph as it is for every device. A saved file holds all of it but `source`."""

    source: Graph
    optimised: Graph
    rules: tuple[SizeRule, ...] = ()
    recipe: Callable[[], Recipe] | None = None  # A function, so that a file's is read only when needed.


@on_host()
def prepare(source: Graph, options: Options, owner: Owner | None = None) -> Prepared:
    """`owner` knows which of the source's tensors are the caller's. The default is none of them."""
    downloaded, owner = download(source), owner or Owner()
    with noting(ledger := Ledger()):
        optimised = optimise(downloaded, options)
    return _owned(downloaded, optimised, size_rules(source), recipe_for(downloaded, optimised, ledger), owner)


@on_host()
def with_weights(
    prepared: Prepared, recipe: Recipe, weights: Weights, options: Options
) -> tuple[Prepared, bool]:
    """The graph prepared for these weights, and whether only its constants differ from what they were."""
    source, nodes = recipe.source(weights)
    source = dataclasses.replace(source, calling=prepared.optimised.calling)
    with noting(ledger := Ledger(recipe.stored)):
        optimised = optimise(source, options)
    same = with_constants_of(optimised, prepared.optimised)
    given = (node for node in nodes if isinstance(node.op, Constant) and node.op.name in weights)
    owner = Owner(Graph((), tuple(Output("", node) for node in given)))
    recipe = recipe.updated(nodes, optimised, ledger)
    return _owned(source, same or optimised, prepared.rules, recipe, owner), same is not None


def _owned(
    source: Graph, optimised: Graph, rules: tuple[SizeRule, ...], recipe: Recipe, owner: Owner
) -> Prepared:
    owned = owner.own(optimised)
    recipe = dataclasses.replace(recipe, template=owner.own(recipe.template), values=owner.own(recipe.values))
    return Prepared(owned if source is optimised else owner.alias(source), owned, rules, lambda: recipe)
