"""A source's assertions about the values in its tensors, as checks that the kernels make."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonexec.builder import Value
from tritonexec.ir.primitives import Gather
from tritonexec.ir.symbolic.algebra import below
from tritonexec.ir.symbolic.expr import upper


class Assertions:
    def __init__(self) -> None:
        self._checks: list[Value] = []  # Each is true, or raises when it is computed.
        self.branches: list[Value] = []  # The tests of the `torch.cond` branches that are being walked.

    def add(self, condition: Value, message: str) -> None:
        g = condition.builder
        failed = ~condition.reshape(()).bool()
        for taken in self.branches:  # Both branches are computed, but only the taken one may fail.
            failed = failed & taken
        # A table of one entry, read at index 1, raises as any index out of range does.
        look_up = Gather((None,), problem=f"the assertion {message!r} failed")
        self._checks.append(g.emit(look_up, g.full((1,), True, torch.bool), failed.to(torch.int64)))

    def attached(self, results: Sequence[Value]) -> list[Value]:
        """The same results, made to depend on the checks so that those are not dead code.

        The smallest result that is never empty carries them. If there is none, every result does.
        """
        results = list(results)
        never_empty = [at for at, each in enumerate(results) if below(0, each.numel())]
        smallest = sorted(never_empty, key=lambda at: upper(results[at].numel()))[:1]
        for at in smallest or range(len(results)):
            for check in self._checks:
                different = (results[at] == 0).to(results[at].dtype)  # Equal branches would fold.
                results[at] = results[at].where(check, different)
        return results
