"""What is done to a graph once per program, before any plan: optimising, owning its weights, placing."""

from __future__ import annotations

from dataclasses import dataclass

from tritonexec.compiler import optimise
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
    downloaded = download(source)
    optimised = optimise(downloaded, options)
    return Prepared(*snapshot(downloaded, optimised, source if borrowed else None), size_rules(source))
