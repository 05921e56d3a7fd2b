"""Plans as a flat list of JSON records, each `[kind, ...]` with its parts given by their positions.

Equal parts are written once. Only the release that wrote the records reads them, so they follow the
dataclasses of `plan.py` field by field. Reading builds those classes and nothing else.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tritonexec import plan
from tritonexec.ir.graph import Origin
from tritonexec.ir.symbolic import expr
from tritonexec.ir.types import DTYPES, TensorType, dtype_name
from tritonexec.program.buckets import Variant

_PLAN_CLASSES = [each for each in vars(plan).values() if getattr(each, "__module__", "") == plan.__name__]
_EXPRESSIONS = [expr.Symbol, expr.Var, expr.FloorDiv, expr.Mod, expr.Min, expr.Max, expr.Sum]
_CLASSES = {each.__name__: each for each in (*_PLAN_CLASSES, *_EXPRESSIONS, Variant, Origin, TensorType)}
_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}


def write_records(root: Any, refer: Callable[[Any], Any]) -> list[Any]:
    """The last record is `root`. `refer` gives JSON that stands for a tensor, bytes or a function."""
    records: list[Any] = []
    by_text: dict[str, int] = {}
    by_identity: dict[int, tuple[int, Any]] = {}  # Holding the value keeps its id from being reused.

    def position(value: Any) -> int:
        if id(value) not in by_identity:
            record = describe(value)
            found = by_text.setdefault(json.dumps(record), len(records))
            if found == len(records):
                records.append(record)
            by_identity[id(value)] = found, value
        return by_identity[id(value)][0]

    def describe(value: Any) -> Any:
        kind = type(value).__name__
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, torch.dtype):
            return ["dtype", dtype_name(value)]
        if isinstance(value, tuple | list | frozenset):
            return ["set" if isinstance(value, frozenset) else "tuple", *map(position, value)]
        if isinstance(value, Mapping):
            return ["mapping", *(position(each) for pair in value.items() for each in pair)]
        if _CLASSES.get(kind) is not type(value):
            return ["reference", refer(value)]
        if isinstance(value, enum.Enum):
            return [kind, position(value.value)]
        if isinstance(value, expr.Expr):
            return [kind, *map(position, value.args)]
        return [kind, *(position(getattr(value, name)) for name in _field_names(kind))]

    position(root)
    return records


def read_records(records: list[Any], resolve: Callable[[Any], Any], renamed: Mapping[str, str]) -> Any:
    """The inverse of `write_records`, with devices `renamed`. Malformed records raise Python's own errors."""
    values: list[Any] = []
    for record in records:
        if not isinstance(record, list):
            values.append(record)
        elif record[0] == "dtype":
            values.append(_DTYPES[record[1]])
        elif record[0] == "reference":
            values.append(resolve(record[1]))
        else:
            values.append(_assemble(record[0], [values[each] for each in record[1:]], renamed))
    return values[-1]


def _assemble(kind: str, parts: list[Any], renamed: Mapping[str, str]) -> Any:
    if kind in ("tuple", "set"):
        return tuple(parts) if kind == "tuple" else frozenset(parts)
    if kind == "mapping":
        return dict(zip(parts[::2], parts[1::2], strict=True))
    cls = _CLASSES[kind]
    if not hasattr(cls, "__dataclass_fields__"):
        return cls(*parts)
    fields = dict(zip(_field_names(kind), parts, strict=True))
    if "device" in fields:
        fields["device"] = renamed[fields["device"]]
    if cls is plan.Plan:
        fields["arena_sizes"] = {renamed[device]: size for device, size in fields["arena_sizes"].items()}
    return cls(**fields)


@functools.cache
def _field_names(kind: str) -> list[str]:
    return [field.name for field in dataclasses.fields(_CLASSES[kind])]
