"""BERT-base with a length that changes: against static plans, and on a stream of mixed lengths."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn

import tritonexec as tx
from bench.answers import Answer
from bench.device import Device, now
from bench.host import without_kernels
from bench.runners import Function
from bench.worker import TURN, Record, Study, noting_failure
from bench.workloads import WORKLOADS

STREAM_REQUESTS = 32


def _setting(device: str, small: bool) -> tuple[nn.Module, Callable[[int], Tensor], int]:
    """The model, a maker of requests, and the greatest length."""
    module, _ = WORKLOADS["bert_1x128"].build(device, small)
    return module, lambda length: torch.randint(100, (1, length), device=device), 24 if small else 512


def _dynamic_executor(module: nn.Module, request: Callable[[int], Tensor], longest: int) -> tx.Executor:
    example, length = request(longest // 4), torch.export.Dim("length", min=1, max=longest)
    ex = tx.compile(module, (example,), device=example.device, dynamic_shapes=({1: length},))
    ex.program.prebuild({symbol.name: range(1, longest + 1) for symbol in ex.program.symbols})
    return ex


def against_static(device: str, small: bool) -> Study:
    """At the top of a bucket of lengths, and at an awkward length within one."""
    where, (module, request, longest) = Device(device), _setting(device, small)
    dynamic = _dynamic_executor(module, request, longest)
    requests = [request(length) for length in (longest // 4, longest // 7)]
    statics = [tx.compile(module, (x,), device=device) for x in requests]
    yield TURN
    for x, static in zip(requests, statics):
        static_us, us = (where.microseconds([partial(ex, x)]) for ex in (static, dynamic))
        verdict = Answer(module, (x,)).judge(dynamic(x))
        yield {"length": x.shape[1], "static_us": static_us, "us": us, **verdict}


def sweep(device: str, small: bool) -> Study:
    """Every length once: how many plans that takes, and the host's time for a size it has not seen."""
    where, (module, request, longest) = Device(device), _setting(device, small)
    with nullcontext() if where.is_gpu else without_kernels():
        ex = _dynamic_executor(module, request, longest)
        yield TURN
        seconds = []
        for x in map(request, range(1, longest + 1)):
            where.synchronize()
            start = now()
            ex(x)
            seconds.append(now() - start)
    yield {
        "lengths": longest,
        "plans": len(ex.program.plans),
        "new_size_us": statistics.median(seconds) * 1e6,
    }


def stream(runner: str, device: str, small: bool) -> Study:
    """The mean time of a request, once each of the stream's lengths has been seen."""
    where, (module, request, longest) = Device(device), _setting(device, small)
    lengths = random.Random(0).choices(range(2, longest + 1), k=2 if small else STREAM_REQUESTS)
    requests = [request(length) for length in lengths]
    record: Record = {"runner": runner}
    function: Function = module
    if runner == "tritonexec":
        function = _dynamic_executor(module, request, longest)
    elif runner != "eager":
        function = torch.compile(module, mode=None if runner == "compile" else runner, dynamic=True)
    for x in requests:
        function(x)
    yield TURN
    with noting_failure(record):
        record["us"] = where.microseconds([partial(function, x) for x in requests])
        record |= Answer(module, (requests[0],)).judge(function(requests[0]))
    yield record
