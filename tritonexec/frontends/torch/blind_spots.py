"""What a source can do to tensors without torch's tracer seeing it, made visible or refused."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, should_allow_numbers_as_tensors
from torch.utils._pytree import tree_map_only

from tritonexec.errors import UnsupportedError
from tritonexec.frontends.torch.owners import identity

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LIFTS = (torch.ops.aten.lift_fresh.default, torch.ops.aten.lift_fresh_copy.default)


@contextlib.contextmanager
def watched(listed: set[Hashable]) -> Iterator[None]:
    """Surrounds a call of the source. `listed` gets the `identity` of each real tensor that `tolist` read."""
    with _traceable_data(), _fake_arithmetic(), _noted_lists(listed), _unedited_arrays():
        yield


def _traceable_data() -> contextlib.AbstractContextManager[Any]:
    """`.data` passes torch's tracer by. For the source, reading it is `detach`, and assigning is refused."""
    original, tracer = vars(torch._C.TensorBase)["data"], threading.get_ident()
    views: dict[tuple[int, int], object] = {}

    def in_source() -> bool:
        is_torch = sys._getframe(2).f_code.co_filename.startswith(_TORCH_FOLDER)
        return threading.get_ident() == tracer and not is_torch

    def read(tensor: torch.Tensor) -> Any:
        if not in_source():
            return original.__get__(tensor)
        view = tensor.detach()
        views[id(tensor), id(view)] = tensor, view
        return view

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not in_source():
            original.__set__(tensor, value)
        elif (id(tensor), id(value)) not in views:  # `x.data += 1` assigns what it read.
            raise UnsupportedError("the source assigns to a tensor's `.data`: write into it with `copy_`")

    return mock.patch.object(torch.Tensor, "data", property(read, assign))


def _fake_arithmetic() -> contextlib.AbstractContextManager[Any]:
    """Fake mode computes arithmetic of real tensors and numbers for real.

    So `self.count += 1` would change the user's module, and `(self.count - 1).item()` would be baked in.
    """
    original = FakeTensorMode.dispatch

    def dispatch(mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def faked(x: torch.Tensor) -> torch.Tensor:
            return x if mode.is_our_fake(x) else mode.from_tensor(x, static_shapes=True)

        if mode.allow_non_fake_inputs and should_allow_numbers_as_tensors(op):
            args, kwargs = tree_map_only(torch.Tensor, faked, (args, kwargs))
        return original(mode, op, types, args, kwargs or {})

    return mock.patch.object(FakeTensorMode, "dispatch", dispatch)


def _noted_lists(listed: set[Hashable]) -> contextlib.AbstractContextManager[Any]:
    original, tracer = torch.Tensor.tolist, threading.get_ident()

    def tolist(tensor: torch.Tensor) -> Any:
        values = original(tensor)
        if threading.get_ident() == tracer:
            listed.add(identity(tensor))
        return values

    return mock.patch.object(torch.Tensor, "tolist", tolist)


@contextlib.contextmanager
def _unedited_arrays() -> Iterator[None]:
    """A tensor made from a NumPy array shares its memory, so the trace would keep only its final values."""
    original, first_seen = FakeTensorMode.dispatch, []

    def dispatch(mode: FakeTensorMode, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _LIFTS and type(args[0]) is torch.Tensor and args[0].is_cpu:
            first_seen.append((args[0], _contents(args[0])))
        return original(mode, op, types, args, kwargs or {})

    with mock.patch.object(FakeTensorMode, "dispatch", dispatch):
        yield
    if any(_contents(tensor) != contents for tensor, contents in first_seen):
        raise UnsupportedError("the source edits a NumPy array after making a tensor of it: copy it first")


def _contents(tensor: torch.Tensor) -> bytes:
    storage = tensor.untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())
