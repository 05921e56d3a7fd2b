"""What a source can do to tensors without torch's tracer seeing it, made visible or refused."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from tritonexec.errors import UnsupportedError
from tritonexec.frontends.torch.encoders import padding_dropped
from tritonexec.utils import compat

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """Surrounds a call of the source."""
    with _traceable_data(), compat.fake_all_arithmetic(), _unedited_arrays(), padding_dropped():
        yield


def literal_of(op: Any, args: Any) -> bytes | None:
    """The bytes of the tensor, if `op` brings one that was made from Python or NumPy data into the trace."""
    if op not in compat.LIFTS or type(args[0]) is not torch.Tensor or not args[0].is_cpu:
        return None
    storage = args[0].untyped_storage()
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


def _traceable_data() -> contextlib.AbstractContextManager[Any]:
    """`.data` bypasses torch's tracer. For the source, reading it is `detach`, and assigning is refused."""
    views: dict[tuple[int, int], object] = {}

    def is_source(caller: FrameType) -> bool:
        return not caller.f_code.co_filename.startswith(TORCH_FOLDER)

    def read(tensor: torch.Tensor) -> Any:
        view = tensor.detach()
        views[id(tensor), id(view)] = tensor, view
        return view

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if (id(tensor), id(value)) not in views:  # `x.data += 1` assigns what it read.
            raise UnsupportedError("the source assigns to a tensor's `.data`: write into it with `copy_`")

    return compat.intercept_data(is_source, read, assign)


@contextlib.contextmanager
def _unedited_arrays() -> Iterator[None]:
    """A tensor made from a NumPy array shares its memory, so the trace would keep only its final values."""
    first_seen = []

    def note(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if (literal := literal_of(op, args)) is not None:
            first_seen.append((op, args, literal))

    with compat.observe_fake_ops(note):
        yield
    if any(literal_of(op, args) != literal for op, args, literal in first_seen):
        raise UnsupportedError("the source edits a NumPy array after making a tensor of it: copy it first")
