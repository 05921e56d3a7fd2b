"""The state of `torch.autocast`, as a value that can be kept and entered again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

DISPATCH_KEYS = {"cpu": torch.DispatchKey.AutocastCPU, "cuda": torch.DispatchKey.AutocastCUDA}
DEVICE_TYPES = tuple(DISPATCH_KEYS)

# The dtype of autocast on each type of device. Where it is off, the type is left out or has None.
State = Mapping[str, torch.dtype | None]


def current() -> State:
    return {kind: torch.get_autocast_dtype(kind) for kind in DEVICE_TYPES if torch.is_autocast_enabled(kind)}


@contextmanager
def entered(state: State) -> Iterator[None]:
    """Replaces the caller's autocast with `state`. Unlike `torch.autocast`, it needs no GPU for "cuda"."""
    before = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in DEVICE_TYPES
    ]
    was_caching = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)  # Only leaving a `torch.autocast` block empties the cache.
        for kind, _, dtype in before:
            torch.set_autocast_enabled(kind, state.get(kind) is not None)
            torch.set_autocast_dtype(kind, state.get(kind) or dtype)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        for kind, was_enabled, dtype in before:
            torch.set_autocast_enabled(kind, was_enabled)
            torch.set_autocast_dtype(kind, dtype)
