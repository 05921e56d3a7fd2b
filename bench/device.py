"""Clocks, memory counters and CUDA graphs. All that differs between a GPU and the host is here."""

from __future__ import annotations

import gc
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch

Call = Callable[[], Any]

ROUNDS = 7
ROUND_SECONDS = 0.03


@cache
def is_rehearsal() -> bool:
    """On the tests' simulated GPU every study runs and checks its answers, and no clock is read."""
    return torch.cuda.is_available() and torch.cuda.get_device_name().startswith("Simulated")


def now() -> float:
    return math.nan if is_rehearsal() else time.perf_counter()


@dataclass(frozen=True)
class Device:
    name: str

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def microseconds(self, calls: Sequence[Call]) -> float:
        """The median time of a call, over rounds that make `calls` in turn, back to back, and wait once."""

        def one_round(repeats: int) -> float:
            sequence = [*calls] * repeats
            self.synchronize()
            start = now()
            for call in sequence:
                call()
            self.synchronize()
            return (now() - start) / repeats

        seconds = one_round(1)
        if is_rehearsal() or (seconds > 10 * ROUND_SECONDS and not self.is_gpu):  # No finer figure is needed.
            return seconds / len(calls) * 1e6
        for _ in range(3):  # torch.compile records its CUDA graphs on later calls, and clocks have to rise.
            seconds = one_round(max(1, int(ROUND_SECONDS / seconds)))
        repeats = max(1, int(ROUND_SECONDS / seconds))
        return statistics.median(one_round(repeats) for _ in range(ROUNDS)) / len(calls) * 1e6

    def copy_bandwidth(self) -> float:
        """Bytes read and written per second by a copy that is far larger than the caches."""
        source = torch.rand(1 << (28 if self.is_gpu and not is_rehearsal() else 22), device=self.name)
        return 2e6 * source.nbytes / self.microseconds([partial(torch.empty_like(source).copy_, source)])

    def captured(self, call: Call) -> Call:
        """`call` as a replay of a CUDA graph, on the tensors that it is bound to. The host has no graphs."""
        if not self.is_gpu:
            return call
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                call()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            result = call()

        def replay(keep_alive: Call = call) -> Any:
            graph.replay()
            return result

        return replay

    def bytes_held(self) -> int:
        """Live tensors, and the whole of each CUDA graph's pool, which nothing else can use."""
        if not self.is_gpu:
            return 0
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return sum(
            segment["total_size" if any(segment["segment_pool_id"]) else "allocated_size"]
            for segment in torch.cuda.memory_snapshot()
        )

    def bytes_borrowed(self, call: Call) -> int:
        """The most that one call allocates at once, its results included."""
        if not self.is_gpu:
            return 0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def bytes_taken_from_driver(self) -> int:
        """By all processes. Unlike torch's counters, this sees graphs and modules too."""
        if not self.is_gpu:
            return 0
        free, total = torch.cuda.mem_get_info()
        return total - free


@contextmanager
def compile_clock(record: dict[str, Any]) -> Iterator[None]:
    """Notes the time that passes, and the CPU time of this process and of the compilers that it ran."""
    wall, cpu = now(), sum(os.times()[:4])
    yield
    if not is_rehearsal():
        record.update(compile_s=now() - wall, compile_cpu_s=sum(os.times()[:4]) - cpu)
