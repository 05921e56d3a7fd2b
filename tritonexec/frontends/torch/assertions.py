"""A source's assertions about the values in its tensors, as checks that the kernels make."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonexec.builder import Value
from tritonexec.ir.expr import upper
from tritonexec.primitives import Gather


class Assertions:
    def __init__(self) -> None:
        self._checks: list[Value] = []  # Each is true, or else an error.
        self.branches: list[Value] = []  # The tests of the `torch.cond` branches that are being walked.

    def add(self, condition: Value, message: str) -> None:
        g = condition.builder
        failed = ~condition.reshape(()).bool()
        for taken in self.branches:  # Both branches are computed, but only one may complain.
            failed = failed & taken
        # A table of one entry, read at index 1, raises as any index out of range does.
        look_up = Gather((None,), problem=f"the assertion {message!r} failed")
        self._checks.append(g.emit(look_up, g.full((1,), True, torch.bool), failed.to(torch.int64)))

    def attached(self, results: Sequence[Value]) -> list[Value]:
        """The same results. The smallest depends on the checks, so that they are not dead code."""
        results = list(results)
        carriers = [at for at, each in enumerate(results) if each.numel() != 0]
        if carriers:
            at = min(carriers, key=lambda at: upper(results[at].numel()))
            for check in self._checks:
                results[at] = results[at].where(check, results[at].zeros_like())
        return results
