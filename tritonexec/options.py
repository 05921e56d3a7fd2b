"""What a caller can choose about a compilation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Target:
    """A GPU architecture. Its figures come from the GPU if one is present, and else from a typical one."""

    capability: int  # 90 for sm_90.
    sm_count: int
    shared_bytes: int  # The most that one program may use.
    model: str = ""  # The name of the GPU, where one is present.

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89


@dataclass(frozen=True)
class Options:
    device: str = "cpu"  # Where nodes run unless `devices` says otherwise: "cpu[:n]" or "cuda:n".
    devices: Mapping[str, str] = field(default_factory=dict)  # From virtual devices to real ones.
    targets: Mapping[str, Target] = field(default_factory=dict)  # For each GPU among them.
    precision: str | None = None
    tune: bool = False
    dump: str | None = None  # A folder that gets the graph after each pass.
    tiles_for: Target | None = None  # Makes the interpreter run the schedule that this GPU would get.
    weights: str | None = None  # The type that products' weights are quantised to.
