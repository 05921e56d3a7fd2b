"""Two simulated GPUs under a CUDA build of torch.

`python -m tests.simulated_gpu COMMAND` runs a command on them.

| File | Stands in for |
|---|---|
| `runtime.c` | The CUDA runtime, under torch's own allocator, streams, events and graphs |
| `aten.py` | torch's CUDA kernels, by its CPU kernels |
| `driver.py` | The CUDA driver, under `cuda.bindings` |
| `kernels.py` | The SMs, by the interpreter or the emulator |
| `machine.py` | The memory and the streams that all of those share. It finds races between them |

This file imports nothing, since every Python process that the command starts imports it.
"""

import os

# The settings are environment variables, so that subprocesses inherit them.
TARGET = "SIMULATED_GPU"  # The first GPU's architecture.
KERNELS = "SIMULATED_GPU_KERNELS"  # "interpreted" or "ptx".
DRIVER = "SIMULATED_GPU_DRIVER"  # The newest CUDA that the driver supports, as in "12.2".
MEMORY = "SIMULATED_GPU_GIB"


def is_active():
    return TARGET in os.environ
