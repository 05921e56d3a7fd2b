"""The ways to run a module that the benchmark compares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import tritonexec as tx
from bench.workloads import Inputs, Workload

Function = Callable[..., Any]


@dataclass(frozen=True)
class Runner:
    make: Callable[[nn.Module, Inputs, Workload], Function]
    compiles: bool = True
    captured: bool = False  # Replayed as a CUDA graph on one fixed set of inputs, with no copies.
    is_peer: bool = True
    tunes: bool = False  # It times kernels as it compiles, so it must have the GPU to itself then.

    @property
    def prepares_early(self) -> bool:
        """Whether it compiles before its turn, beside other processes."""
        return self.compiles and not self.tunes


def _tritonexec(tune: bool) -> Runner:
    return Runner(
        lambda module, x, _: tx.compile(module, x, device=x[0].device, tune=tune), is_peer=False, tunes=tune
    )


def _torch_compile(mode: str | None) -> Runner:
    return Runner(lambda module, *_: torch.compile(module, mode=mode, dynamic=False))


def _tuned_torch_compile(module: nn.Module, inputs: Inputs, workload: Workload) -> Function:
    from torch._inductor import config

    # Set for the whole process, which runs no other runner: Dynamo reads `freezing` outside the backend.
    config.freezing = not workload.has_state
    config.max_autotune = config.coordinate_descent_tuning = True
    if workload.is_model and inputs[0].is_cuda and torch.cuda.get_device_capability() >= (9, 0):
        config.triton.enable_pdl = True
    return torch.compile(module, dynamic=False)


def _aot_inductor(module: nn.Module, inputs: Inputs, workload: Workload) -> Function:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    package = aoti_compile_and_package(torch.export.export(module, inputs))
    return aoti_load_package(package, run_single_threaded=True)  # Without that, it cannot be captured.


# In the order of measurement. A capture that fails can spoil its process, so captures come last. The
# default plan is made before the tuned one, or it would find the tuner's winners in the cache.
RUNNERS = {
    "eager": Runner(lambda module, *_: module, compiles=False),
    "compile": _torch_compile(None),
    "reduce-overhead": _torch_compile("reduce-overhead"),
    "aot-inductor": Runner(_aot_inductor),
    "tritonexec": _tritonexec(tune=False),
    "tritonexec-tuned": _tritonexec(tune=True),
    "eager-graph": Runner(lambda module, *_: module, compiles=False, captured=True),
    "aot-inductor-graph": Runner(_aot_inductor, captured=True),
    "compile-tuned": Runner(_tuned_torch_compile, captured=True, tunes=True),
}
