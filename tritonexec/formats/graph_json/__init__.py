"""The JSON graph format, which `docs/graphs.md` describes."""

from tritonexec.formats.graph_json.reader import graph_from_json
from tritonexec.formats.graph_json.writer import graph_to_json, save_graph

__all__ = ["graph_from_json", "graph_to_json", "save_graph"]
