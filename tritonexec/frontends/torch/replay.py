"""Records the torch calls that a source makes, to tell cheaply whether another run makes the same ones.

The second run computes nothing: each call gets the recorded result, so it costs only the source's own Python.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tritonexec.frontends.torch.layouts import layout_of

# These change no tensor, so a run may make more or fewer of them.
_QUERIES = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "_set_grad_enabled"}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (str, complex, torch.dtype, torch.device, torch.layout, torch.memory_format)

SameNumber = Callable[[Any, Any], bool]


class Diverged(BaseException):
    """Leaves a replay. It is no `Exception`, which the source might catch."""


@dataclass(frozen=True)
class _Call:
    function: Any
    arguments: Any
    result: Any


class Recording(TorchFunctionMode):
    def __init__(self, inspect: Callable[[Any, Any, Any], None]) -> None:
        """`inspect` gets the function, the positional arguments and the result of each call."""
        super().__init__()
        self._inspect = inspect
        self.calls: list[_Call] = []
        self.is_in_call = False
        # A replay has each tensor in its final shape, and would trace the bodies of control flow again.
        self.can_replay = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or _name(func) in _QUERIES:
            return func(*args, **kwargs)
        written = [x for x in args[:1] if torch.is_tensor(x) and _name(func).endswith("_")]
        arguments, layouts = _arguments(args, kwargs), [*map(layout_of, written)]
        self.is_in_call = True
        try:
            result = func(*args, **kwargs)
        finally:
            self.is_in_call = False
        if any(isinstance(x, torch.fx.GraphModule) for x in args) or layouts != [*map(layout_of, written)]:
            self.can_replay = False
        self._inspect(func, args, result)
        self.calls.append(_Call(func, arguments, _unshared(result)))
        return result


class Replay(TorchFunctionMode):
    """Raises `Diverged` at the first call that is not the recording's next."""

    def __init__(self, recording: Recording, same_number: SameNumber) -> None:
        super().__init__()
        self._calls, self._same_number = iter(recording.calls), same_number

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _name(func) in _QUERIES:
            return func(*args, **kwargs)
        call = next(self._calls, None)
        if call is None or call.function != func or not self.same(call.arguments, _arguments(args, kwargs)):
            raise Diverged
        return _unshared(call.result)

    @property
    def is_finished(self) -> bool:
        return next(self._calls, None) is None

    def same(self, a: Any, b: Any) -> bool:
        """Tensors are compared by identity, since a replay hands out the recorded ones."""
        if a is b:
            return True
        if isinstance(a, _NUMBERS) and isinstance(b, _NUMBERS):
            return self._same_number(a, b)
        if type(a) is not type(b):
            return False
        if isinstance(a, tuple | list):
            return len(a) == len(b) and all(map(self.same, a, b))
        return isinstance(a, _PLAIN) and a == b


def _name(function: Any) -> str:
    """That of the attribute, for the getter of one."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def _arguments(args: Any, kwargs: Any) -> Any:
    autocast = [
        torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cpu", "cuda")
    ]
    return _as_tuples((args, kwargs, autocast))


def _as_tuples(nest: Any) -> Any:
    if isinstance(nest, slice):
        return slice, nest.start, nest.stop, nest.step
    if isinstance(nest, dict):
        return _as_tuples([*nest.items()])
    return (type(nest), *map(_as_tuples, nest)) if isinstance(nest, tuple | list) else nest


def _unshared(result: Any) -> Any:
    """The source may edit a list that it gets."""
    return copy.copy(result) if isinstance(result, list) else result
