"""ONNX models, from opset 7 on."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from tritonexec.errors import UnsupportedError

if TYPE_CHECKING:
    from onnx import ModelProto

    from tritonexec.ir.family import GraphFamily
    from tritonexec.ir.graph import Graph


def require_onnx() -> None:
    try:
        import onnx  # noqa: F401
        import onnx_ir  # noqa: F401
    except ImportError as error:
        raise UnsupportedError(
            f"ONNX models need the packages onnx and onnx_ir ({error}): "
            "run `pip install '.[onnx]'` in tritonexec's checkout"
        ) from None


def from_onnx(source: ModelProto | str | os.PathLike[str]) -> Graph | GraphFamily:
    """The model's graph, or a family of them if its structure depends on the call."""
    require_onnx()
    from tritonexec.frontends.onnx.parser import parse_model
    from tritonexec.frontends.onnx.specialisation import convert

    return convert(parse_model(source))
