"""What a cubin says about itself. Reading it needs neither Triton nor a driver."""

from __future__ import annotations

import re
import struct

_TOOLKIT_NOTE = re.compile(rb"Cuda compilation tools, release (\d+)\.")
_LAST_ABI_WITHOUT_NOTE = 7


def cuda_major(cubin: bytes) -> int:
    """The major version of CUDA that assembled `cubin`. A driver of that version or a later one loads it."""
    abi, version = struct.unpack_from("<8xB11xI", cubin)
    if abi <= _LAST_ABI_WITHOUT_NOTE:
        return int(version) // 10  # 129 is CUDA 12.9.
    # The ELF header no longer tells: CUDA 13 always writes ABI 8, and CUDA 12 does for sm_100 and later.
    note = _TOOLKIT_NOTE.search(cubin)
    return int(note[1]) if note else 13
