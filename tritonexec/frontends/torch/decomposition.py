"""Runs torch's own definition of an op on fake tensors, and reports each simpler op that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from tritonexec.frontends.torch import cuda_ops, definitions, quantisation, random, spectra
from tritonexec.frontends.torch.aliasing import Alias
from tritonexec.frontends.torch.disguise import call_as_on_host
from tritonexec.utils import compat
from tritonexec.utils.compat import OpOverload, schema_of

aten = torch.ops.aten
DEFINITIONS = definitions.DEFINITIONS | quantisation.DEFINITIONS | random.DEFINITIONS | spectra.DEFINITIONS
DEFINITIONS |= cuda_ops.DEFINITIONS

# Takes an op, its arguments with aliases for tensors, and its fake result. Gives the result's aliases.
Lower = Callable[[OpOverload, Any, Any, Any], Any]


class NotComputed:
    """In place of a result that only gradients need, such as attention's log-sum-exp."""


def name_of(op: OpOverload) -> str:
    return schema_of(op).name.removeprefix("aten::")


def keys_of(op: OpOverload) -> tuple[str, str]:
    """What the op may be listed under in a table, the closer match first."""
    return f"{name_of(op)}.{compat.overload_name(op)}", name_of(op)


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list | tuple):
        items = [map_leaves(each, change) for each in tree]
        return items if isinstance(tree, list) else tuple(items)
    return (
        {key: map_leaves(each, change) for key, each in tree.items()}
        if isinstance(tree, dict)
        else change(tree)
    )


def leaves(tree: Any, kind: type | tuple[type, ...]) -> Iterator[Any]:
    if isinstance(tree, kind):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for each in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(each, kind)


def definition_of(op: OpOverload) -> Callable[..., Any] | None:
    """A function that computes `op` with simpler torch ops: ours if there is one, or else torch's."""
    if name_of(op).startswith("_foreach_"):
        return definitions.for_each(name_of(op))
    is_inferred = (
        schema_of(op).is_mutable and op.namespace == "aten" and name_of(op) not in random.DEFINITIONS
    )
    if is_inferred and (functional := _functional_form(op)):
        return functional
    if own := next((DEFINITIONS[key] for key in keys_of(op) if key in DEFINITIONS), None):
        return own
    if compat.can_decompose(op):
        return op.decompose
    if quantisation.has_plain_kernel(name_of(op)):
        return compat.kernel_of(op)
    return getattr(op, "impl_aten", None) if op.namespace == "prims" else compat.decompositions().get(op)


def _functional_form(op: OpOverload) -> Callable[..., Any] | None:
    """`x.add_(y)` and `add(x, y, out=x)` are both `x.copy_(add(x, y))`."""
    name = name_of(op)
    outs = [each.name for each in schema_of(op).arguments if each.is_out]
    base_name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if not hasattr(aten, base_name) or (base_name == name and not outs):
        return None

    def functional(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(each) for each in outs] or [args[0]]
        if outs and any(each.name == "dtype" for each in schema_of(op).arguments):
            kwargs["dtype"] = kwargs.get("dtype") or targets[0].dtype
        results = getattr(aten, base_name)(*args, **kwargs)
        for target, result in zip(targets, results if len(targets) > 1 else [results]):
            if target.shape != result.shape:
                raise NotImplementedError("it would resize its `out` tensor")
            target.copy_(result)
        return targets if len(targets) > 1 else targets[0]

    return functional


class Decomposer(compat.TorchDispatchMode):
    def __init__(self, fake_mode: Any, lower: Lower, constant: Callable[[torch.Tensor], Alias]) -> None:
        super().__init__()
        self.fake_mode, self.lower, self.constant = fake_mode, lower, constant
        self.aliases: dict[int, Alias] = {}  # By the id of the fake tensor, which the alias keeps alive.

    def run(self, definition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), self._fake)
        with torch.no_grad(), compat.enable_python_dispatcher(), self:
            result = call_as_on_host(definition, args, kwargs)
        if result is NotImplemented:
            raise NotImplementedError("torch has no decomposition for these arguments")
        return map_leaves(result, self._alias)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands, options = map_leaves((args, kwargs or {}), self._alias)
        with self.fake_mode:
            result = op(*map_leaves(operands, self._fake), **map_leaves(options, self._fake))
        if op.namespace != "prim":  # A `prim` op only asks for a device or a layout.
            with compat.disable_python_dispatcher():
                map_leaves(self.lower(op, operands, options, result), self._fake)
        return result

    def _fake(self, value: Any) -> Any:
        if isinstance(value, Alias):
            self.aliases[id(value.traced)] = value
            return value.traced
        return value

    def _alias(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if alias := self.aliases.get(id(value)):
            return alias
        return NotComputed if isinstance(value, compat.FakeTensor) else self.constant(value)
