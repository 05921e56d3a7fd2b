"""What the segments of one captured graph share, and how one of them says that it must be cut."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tritonexec.errors import UnsupportedError
from tritonexec.frontends.torch.walking import Problem, listing


class Refused(UnsupportedError):
    """A graph cannot run as one executor. Each of the `problems`, if any, has a node's name as its tag."""

    def __init__(self, reason: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(reason)
        self.problems = problems


@dataclass
class Context:
    device: torch.device
    settings: Mapping[str, Any]  # For `tx.compile`.
    fallback: bool
    unreported: list[Problem] = field(default_factory=list)  # One warning lists all that a call has found.

    def fall_back(self, problems: Sequence[Problem]) -> None:
        """Notes that these ops are left to eager torch, or refuses them."""
        if not self.fallback:
            raise UnsupportedError(
                f"these ops are not supported:\n{listing(problems)}\n"
                'To run them in eager torch, leave out the option "fallback": False.'
            ) from None
        self.unreported += problems
