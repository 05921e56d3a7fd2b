"""The flags that kernels set when an index is out of range."""

from __future__ import annotations

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.errors import Error
from tritonexec.plan import ALIGNMENT

FLAG_STRIDE = ALIGNMENT // 4  # Each flag is an aligned int32, like any other buffer.


class OutOfRangeError(Error, IndexError):
    """A graph met an index outside the axis that it selects from."""


class Faults:
    """The flags lie in host memory, pinned for GPUs to write, so reading them never waits for a GPU."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._tensors: dict[tuple[str, ...], torch.Tensor] = {}
        self.flags: list[tuple[memoryview, tuple[str, ...]]] = []  # Empty for most graphs.

    def tensor(self, meanings: tuple[str, ...]) -> torch.Tensor:
        """A row for each flag. Plans with the same faults share it."""
        if meanings not in self._tensors:
            shape = (len(meanings), FLAG_STRIDE)
            rows = (
                cuda_torch.pinned(shape, torch.int32)
                if self._pinned
                else cuda_torch.empty(shape, torch.int32, "cpu")
            )
            array = rows.numpy()
            array.fill(0)
            self.flags.append((array[:, 0].data, meanings))
            self._tensors[meanings] = rows
        return self._tensors[meanings]

    def check(self) -> None:
        """Raises for the flags that are set, and clears them."""
        for flags, _ in self.flags:
            if any(flags):
                raise OutOfRangeError("; ".join(self.take()))

    def take(self) -> list[str]:
        """What the flags that are set mean. Clears them."""
        found = []
        for flags, meanings in self.flags:
            for position, meaning in enumerate(meanings):
                if flags[position]:
                    flags[position] = 0
                    found.append(meaning)
        return list(dict.fromkeys(found))
