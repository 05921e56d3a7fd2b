"""The host, as opposed to a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


def is_host(device: str) -> bool:
    return device.startswith("cpu")


@contextmanager
def on_host() -> Iterator[None]:
    """Makes new tensors on the host, whatever default device the caller has set. Also a decorator."""
    # A device mode slows every torch call, so one is entered only if needed.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
