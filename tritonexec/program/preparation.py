"""What is done to a graph once per program, before any plan: optimising, owning its weights, placing."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from tritonexec.compiler import passes
from tritonexec.compiler.dump import dump
from tritonexec.compiler.passes import placement
from tritonexec.ir.graph import Graph
from tritonexec.options import Options
from tritonexec.program.ownership import download, snapshot
from tritonexec.program.size_rules import SizeRule, size_rules
from tritonexec.utils.host import on_host


@dataclass(frozen=True)
class Prepared:
    """A program's graph as it is for every device. A saved file holds all of it but `source`."""

    source: Graph
    optimised: Graph
    rules: tuple[SizeRule, ...] = ()


@on_host()
def prepare(source: Graph, options: Options, borrowed: bool = True) -> Prepared:
    """`borrowed` says that the source's tensors are the caller's, who may change them later."""
    serial = itertools.count()

    def observe(name: str, graph: Graph) -> None:
        dump(graph, f"{next(serial):02}_{name}", options)

    observe("source", source)
    downloaded = download(source)
    optimised = passes.optimise(downloaded, options.precision, observe if options.dump else None)
    return Prepared(*snapshot(downloaded, optimised, source if borrowed else None), size_rules(source))


def place(optimised: Graph, options: Options) -> Graph:
    placed = placement.place(optimised, options)
    dump(placed, "99_placed", options)
    return placed
