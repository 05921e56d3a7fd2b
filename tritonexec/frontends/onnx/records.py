"""A parsed model as JSON, for a saved program that may have to derive further cases."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tritonexec.frontends.onnx.model import Body, Model, Operator, Reference
from tritonexec.ir.json.expressions import SizeWriter, read_size, read_symbols
from tritonexec.ir.symbolic.expr import Expr
from tritonexec.ir.types import DTYPES, INT4, TensorType, dtype_name

_CLASSES = {each.__name__: each for each in (Body, Model, Operator, Reference, TensorType)}
_DTYPES = {dtype_name(each): each for each in (*DTYPES, *INT4)}


def write_model(model: Model, store: Callable[[torch.Tensor], str]) -> dict[str, Any]:
    sizes = SizeWriter()

    def write(value: Any) -> Any:
        """Anything but None, a bool, an int or a string is a list that begins with its kind."""
        if isinstance(value, torch.Tensor):
            data = value.contiguous().view(-1).view(torch.uint8)
            return ["tensor", store(data), dtype_name(value.dtype), value.shape]
        if isinstance(value, tuple | list):
            return [type(value).__name__, *map(write, value)]
        if isinstance(value, Mapping):
            return ["dict", {key: write(each) for key, each in value.items()}]
        if type(value) in _CLASSES.values():
            return [
                type(value).__name__,
                {f.name: write(getattr(value, f.name)) for f in dataclasses.fields(value)},
            ]
        if isinstance(value, Expr):
            return ["size", sizes.write(value)]
        if isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, torch.dtype):
            return ["dtype", dtype_name(value)]
        return ["float", repr(value)] if isinstance(value, float) else value

    return {"model": write(model), "sizes": sizes.declarations}


def read_model(record: dict[str, Any], load: Callable[[str], torch.Tensor]) -> Model:
    scope = read_symbols(record["sizes"])

    def entries(data: dict[str, Any]) -> dict[str, Any]:
        return {key: read(each) for key, each in data.items()}

    readers: dict[str, Callable[..., Any]] = {
        "tensor": lambda name, dtype, shape: load(name).view(-1).view(_DTYPES[dtype]).view(shape),
        "tuple": lambda *items: tuple(map(read, items)),
        "list": lambda *items: list(map(read, items)),
        "dict": entries,
        "size": lambda text: read_size(text, scope),
        "bytes": base64.b64decode,
        "dtype": _DTYPES.__getitem__,
        "float": float,
    }

    def read(data: Any) -> Any:
        if not isinstance(data, list):
            return data
        kind, *rest = data
        return _CLASSES[kind](**entries(*rest)) if kind in _CLASSES else readers[kind](*rest)

    return read(record["model"])
