"""PyTorch functions, modules, exported programs and `.pt2` files, through `torch.export`."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from torch.export import ExportedProgram

from tritonexec.errors import GraphError
from tritonexec.frontends.torch.exported import describe, read_pt2
from tritonexec.frontends.torch.importer import import_graph
from tritonexec.frontends.torch.tracing import trace
from tritonexec.ir.graph import Graph

__all__ = ["from_torch", "load_pt2"]


def from_torch(
    source: Any, example_inputs: Any = None, dynamic_shapes: Any = None, device_names: Collection[str] = ()
) -> Graph:
    """Nodes inside a submodule whose qualified name is in `device_names` get that virtual device."""
    if not isinstance(source, ExportedProgram):
        return import_graph(trace(source, example_inputs, dynamic_shapes), device_names)
    if dynamic_shapes is not None:
        raise GraphError("an exported program's shapes are settled: give dynamic_shapes to torch.export")
    return import_graph(describe(source), device_names)


def load_pt2(path: str | os.PathLike[str], device_names: Collection[str] = ()) -> Graph:
    return import_graph(describe(read_pt2(path)), device_names)
