"""Custom ops in torch code. All are one torch operator, which a trace records and the importer lowers."""

from __future__ import annotations

import ast
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tritonexec.errors import UnsupportedError
from tritonexec.ir.primitives.custom import Attributes

OPERATOR = "tritonexec::custom"

_OPS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_SERIALS: dict[str, Iterator[int]] = {}


def register(op: Any, label: str) -> str:
    """The key under which traces refer to `op`. It is the same in every process that defines `op`."""
    key = f"{label}-{next(_SERIALS.setdefault(label, itertools.count()))}"
    _OPS[key] = op
    return key


def call(key: str, inputs: Sequence[torch.Tensor], attributes: Attributes) -> list[torch.Tensor]:
    integers: list[Any] = []
    return torch.ops.tritonexec.custom(list(inputs), key, _template(attributes, integers), integers)


def lower(inputs: Sequence[Any], key: str, template: str, integers: Sequence[Any]) -> Sequence[Any]:
    """The operator on a builder's values."""
    results = _find(key)(*inputs, **dict(_filled(template, integers)))
    return results if isinstance(results, tuple) else [results]


def _find(key: str) -> Any:
    if (op := _OPS.get(key)) is None:
        name = key.rsplit("-", 2)[0]
        raise UnsupportedError(
            f"the custom op {name!r} is not defined here as it was traced: import it first"
        )
    return op


def _template(value: Any, integers: list[Any]) -> str:
    """`value` as a Python literal. Integers go to `integers` and leave `...`, as they may be symbolic."""
    if isinstance(value, tuple):
        return "(" + "".join([_template(each, integers) + "," for each in value]) + ")"
    if isinstance(value, (torch.dtype, float)):  # Dtypes and infinities have no literals.
        return f"['{value}']"
    if value is None or isinstance(value, (str, bool)):
        return repr(value)
    integers.append(value)
    return "..."


def _filled(template: str, integers: Sequence[Any]) -> Attributes:
    rest = iter(integers)

    def fill(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(fill, value))
        if isinstance(value, list):
            (text,) = value
            return getattr(torch, text.removeprefix("torch.")) if text.startswith("torch.") else float(text)
        return next(rest) if value is ... else value

    return fill(ast.literal_eval(template))


def _run(inputs: Any, key: str, template: str, integers: Any) -> list[torch.Tensor]:
    return _find(key)._run(inputs, _filled(template, integers))


def _allocate(inputs: Any, key: str, template: str, integers: Any) -> list[torch.Tensor]:
    return _find(key)._allocate(inputs, _filled(template, integers))


def _refuse_gradient(*_: Any) -> None:
    raise UnsupportedError("a custom op has no gradient")


_LIBRARY = torch.library.Library("tritonexec", "DEF")
_LIBRARY.define("custom(Tensor[] inputs, str key, str template, SymInt[] integers) -> Tensor[]")
_LIBRARY.impl("custom", _run, "CompositeExplicitAutograd")
torch.library.register_fake(OPERATOR, _allocate, lib=_LIBRARY)
torch.library.register_autograd(OPERATOR, _refuse_gradient, lib=_LIBRARY)
