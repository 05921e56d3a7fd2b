"""What is done to a graph once per program, before any plan: optimising, and owning its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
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
def prepare(
    source: Graph, options: Options, owner: Owner | None = None, siblings: Sequence[Prepared] = ()
) -> Prepared:
    """`owner` knows which of the source's tensors are the caller's. The default is none of them.

    `siblings` are other cases of the same source. A weight that one of them has is taken from there.
    """
    downloaded, owner = download(source), owner or Owner()
    if siblings:
        recipe = recipe_for(downloaded, downloaded, Ledger()).borrowing(recipes_of(siblings))
        unprepared = Prepared(downloaded, downloaded, size_rules(source))
        return with_weights(unprepared, recipe, {}, options, siblings, owner)[0]
    with noting(ledger := Ledger()):
        optimised = optimise(downloaded, options)
    return _owned(downloaded, optimised, size_rules(source), recipe_for(downloaded, optimised, ledger), owner)


@on_host()
def with_weights(
    prepared: Prepared,
    recipe: Recipe,
    weights: Weights,
    options: Options,
    siblings: Sequence[Prepared] = (),
    owner: Owner | None = None,
) -> tuple[Prepared, bool]:
    """The graph prepared for these weights, and whether only its constants differ from what they were."""
    source, nodes = recipe.source(weights)
    source = dataclasses.replace(source, calling=prepared.optimised.calling)
    with noting(ledger := Ledger(recipe.stored)):
        optimised = optimise(source, options)
    same = with_constants_of(optimised, prepared.optimised)
    given = (node for node in nodes if isinstance(node.op, Constant) and node.op.name in weights)
    owner = owner or Owner(Graph((), tuple(Output("", node) for node in given)))
    recipe, optimised = recipe.updated(nodes, optimised, ledger), same or optimised
    if siblings:
        held = [*(each.optimised for each in siblings), *(each.values for each in recipes_of(siblings))]
        owner.share([optimised, recipe.template, recipe.values], held)
        source = optimised  # The source itself would hold a second copy of each weight that a pass replaced.
    return _owned(source, optimised, prepared.rules, recipe, owner), same is not None


def recipes_of(siblings: Sequence[Prepared]) -> list[Recipe]:
    return [each.recipe() for each in siblings if each.recipe]


def _owned(
    source: Graph, optimised: Graph, rules: tuple[SizeRule, ...], recipe: Recipe, owner: Owner
) -> Prepared:
    owned = owner.own(optimised)
    recipe = dataclasses.replace(recipe, template=owner.own(recipe.template), values=owner.own(recipe.values))
    return Prepared(owned if source is optimised else owner.alias(source), owned, rules, lambda: recipe)
