"""Reads the devices that a caller names, and chooses one where none is named."""

from __future__ import annotations

import functools
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Set

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.errors import Error
from tritonexec.options import Target
from tritonexec.utils.host import is_host

Device = str | torch.device


def default_device() -> str:
    if os.environ.get("TRITON_INTERPRET") != "1" and torch.cuda.is_available():
        return f"cuda:{torch.cuda.current_device()}"
    _warn_once_of_the_interpreter()
    return "cpu"


@functools.cache
def _warn_once_of_the_interpreter() -> None:
    cause = "TRITON_INTERPRET is 1" if os.environ.get("TRITON_INTERPRET") == "1" else "there is no CUDA GPU"
    warnings.warn(
        f"tritonexec: {cause}, so kernels run in Triton's interpreter, which is slow. "
        'Pass device="cpu" to choose that without this notice.',
        stacklevel=1,
    )


def real_device(device: object, must_exist: bool = True) -> str:
    """One spelling for each device: `cpu`, `cpu:1` and up, `cuda:0` and up."""
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,3}))?", str(device)) if isinstance(device, Device) else None
    if match is None:
        raise Error(f'there is no device {str(device)!r}: a device is "cpu", "cuda" or "cuda:<number>"')
    kind, index = match[1], int(match[2] or 0)
    if kind == "cpu":
        return f"cpu:{index}" if index else "cpu"
    if must_exist and not exists(f"cuda:{index}"):
        present = ", ".join(f"cuda:{each}" for each in range(cuda_torch.gpu_count()))
        here = f"this machine has {present}" if present else 'torch finds no GPU here; "cpu" needs none'
        raise Error(f"the device {str(device)!r} does not exist: {here}")
    return f"cuda:{torch.cuda.current_device() if must_exist and match[2] is None else index}"


def real_devices(devices: object, must_exist: bool = True) -> dict[str, str]:
    if devices is None:
        return {}
    if not isinstance(devices, Mapping) or not all(isinstance(name, str) for name in devices):
        raise Error(f"devices must map the names of virtual devices to real ones, got {devices!r}")
    return {name: real_device(device, must_exist) for name, device in devices.items()}


def check_virtual(named: Iterable[str], present: Set[str]) -> None:
    if unknown := [name for name in named if name not in present]:
        outermost = sorted(name for name in present if name.rpartition(".")[0] not in present)
        raise Error(f"devices names {unknown}, but the source's virtual devices are {outermost}")


def exists(device: str) -> bool:
    return is_host(device) or int(device.partition(":")[2]) < cuda_torch.gpu_count()


def targets_of(devices: Iterable[str]) -> dict[str, Target]:
    """The architecture of each GPU among `devices`."""
    gpus = [device for device in dict.fromkeys(devices) if not is_host(device)]
    if not gpus:
        return {}
    from tritonexec.backends.triton.compilation import target_of

    return {device: target_of(device) for device in gpus}


def interpreter_tiles() -> Target | None:
    """The GPU whose tile sizes the interpreter should use, as in `TRITONEXEC_TILES=sm_90`."""
    if not (name := os.environ.get("TRITONEXEC_TILES")):
        return None
    from tritonexec.backends.triton.compilation import parse_target

    return parse_target(name)
