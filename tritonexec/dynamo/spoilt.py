"""The caller's tensors that a failed run has written. Nothing computes with one until it is set anew.

Kernels go on after a fault, where eager torch stops. An executor's own state has `reset_state()` for that,
but here the buffers are the module's, and the caller restores them by writing to them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tritonexec.errors import Error
from tritonexec.utils.compat import write_count

# For each tensor, why its run failed, and its count of writes at that time.
_spoilt: WeakIdKeyDictionary = WeakIdKeyDictionary()

ADVICE = (
    "The buffers and arguments that the run writes may now hold wrong values: set them anew, as "
    "`load_state_dict` does. After that, those made in inference mode also need `torch.compiler.reset()`"
)


def note(tensors: Iterable[torch.Tensor], cause: str) -> None:
    for x in tensors:
        _spoilt[x] = cause, write_count(x)


def refuse(args: Sequence[Any]) -> None:
    for x in filter(_spoilt.__contains__, filter(torch.is_tensor, args)) if _spoilt.data else ():
        cause, writes = _spoilt[x]
        if write_count(x) == writes:
            raise Error(f"an earlier run failed ({cause}). {ADVICE}")
        del _spoilt[x]


def reset() -> None:
    _spoilt.clear()
