"""The address space of a launch.

Each argument gets a region of its own, far from the others. So an address says which argument it came
from, and an access that strays from it is caught even where the tensors are neighbours in an arena.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tritonexec.errors import Error

REGION_BITS = 52
PAGE_BYTES = 4096  # An address keeps the real one's offset in its page, and so its alignment.


class KernelError(Error):
    """A kernel failed in the interpreter."""


@dataclass(frozen=True)
class ArgumentRegion:
    name: str
    base: int
    content: np.ndarray  # The tensor's bytes.
    itemsize: int

    def locate(self, addresses: np.ndarray, low: int, high: int, dtype: np.dtype) -> tuple[Any, Any]:
        """The region as an array of `dtype`, and the positions of `addresses` in it."""
        size = dtype.itemsize
        count = self.content.size // size
        for position in ((low - self.base) // size, (high - self.base) // size):
            if not 0 <= position < count:
                raise KernelError(f"out of bounds: element {position} of {self.name}, which has {count}")
        positions = addresses - self.base
        if size > self.itemsize and (addresses % size).any():
            raise KernelError(f"a misaligned access to {self.name} as {dtype}")
        positions >>= size.bit_length() - 1
        return self.content[: count * size].view(dtype), positions


class AddressSpace:
    """Its methods take flat int64 arrays of addresses, with the masked lanes left out."""

    def __init__(self) -> None:
        self._regions: list[ArgumentRegion] = []

    def add(self, name: str, tensor: torch.Tensor) -> int:
        """Maps a flat tensor, which the caller keeps alive, and returns its address."""
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            raise KernelError(f"{name} is not a dense tensor on the CPU")
        content, offset = np.empty(0, np.uint8), 0
        if tensor.numel():
            # `Tensor.numpy` would forbid the owner ever to resize the tensor.
            interface = {"data": (tensor.data_ptr(), False), "shape": (tensor.nbytes,), "typestr": "|u1"}
            content = np.asarray(SimpleNamespace(__array_interface__=interface))
            offset = tensor.data_ptr() % PAGE_BYTES
        middle = (2 * len(self._regions) + 1) << (REGION_BITS - 1)
        self._regions.append(ArgumentRegion(name, middle + offset, content, tensor.element_size()))
        return middle + offset

    def load(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = np.empty(addresses.shape, dtype)
        for array, positions, lanes in self._resolve(addresses, dtype):
            values[lanes] = array[positions]
        return values

    def store(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for array, positions, lanes in self._resolve(addresses, values.dtype):
            array[positions] = values[lanes]

    def update(self, addresses: np.ndarray, change: Callable[..., Any], *operands: np.ndarray) -> np.ndarray:
        """Stores `change(old, *operands)` lane by lane, as atomics do, and returns the old values."""
        previous = np.empty_like(operands[0])
        for lanes in _rounds(addresses):
            previous[lanes] = old = self.load(addresses[lanes], previous.dtype)
            self.store(addresses[lanes], change(old, *(operand[lanes] for operand in operands)))
        return previous

    def _resolve(self, addresses: np.ndarray, dtype: np.dtype) -> Iterator[tuple[Any, Any, Any]]:
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        first, last = low >> REGION_BITS, high >> REGION_BITS
        if first < 0 or last >= len(self._regions):
            raise KernelError("out of bounds: an address lies far outside every argument")
        if first == last:
            yield *self._regions[first].locate(addresses, low, high, dtype), slice(None)
            return
        owners = addresses >> REGION_BITS  # `tl.where` chose between the pointers of several arguments.
        for owner in np.unique(owners):
            lanes = owners == owner
            for array, positions, _ in self._resolve(addresses[lanes], dtype):
                yield array, positions, lanes


def _rounds(addresses: np.ndarray) -> list[np.ndarray]:
    """Splits the lanes into rounds, so that no two lanes of a round have the same address."""
    order = np.argsort(addresses, kind="stable")
    ordered = addresses[order]
    visit = np.arange(order.size) - np.searchsorted(ordered, ordered)
    return np.split(order[np.argsort(visit, kind="stable")], np.cumsum(np.bincount(visit))[:-1])
