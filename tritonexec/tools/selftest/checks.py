"""The checks. Each runs a function as a graph on the GPU, and in eager torch on the host."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.builder import GraphBuilder
from tritonexec.options import Options
from tritonexec.program.devices import targets_of
from tritonexec.program.preparation import prepare
from tritonexec.program.program import Program
from tritonexec.runtime.base_executor import BaseExecutor
from tritonexec.runtime.tensors import duplicate

STALL_CYCLES = 200_000_000  # About a tenth of a second, in which the host queues a check's work.
QUEUED_RUNS = 24

Function = Callable[..., Any]  # Of tensors, or of a builder's values.


class TorchGpu:
    """The torch calls that a user would make around an executor."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        torch.cuda.set_device(self.device)
        return tensor.to(self.device)

    def stream(self) -> contextlib.AbstractContextManager[Any]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        return torch.cuda.stream(side)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield graph.replay


def _executor(gpu: TorchGpu, function: Function, *shapes: Sequence[int | str], dtype: torch.dtype) -> Any:
    g = GraphBuilder()
    inputs = [
        g.input(f"x{position}", [g.dim(size) if isinstance(size, str) else size for size in shape], dtype)
        for position, shape in enumerate(shapes)
    ]
    options = Options(gpu.device, targets=targets_of([gpu.device]))
    return BaseExecutor(Program(prepare(g.build(function(*inputs)), options), options))


def _numbers(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Small and whole, so that sums are exact in any order."""
    return torch.randint(-2, 3, tuple(shape)).to(dtype)


def _compare(actual: torch.Tensor, function: Function, *inputs: torch.Tensor) -> None:
    expected, tolerance = function(*(x.float() for x in inputs)), 1e-4 if actual.itemsize == 4 else 1e-2
    torch.testing.assert_close(duplicate(actual, "cpu").float(), expected, rtol=tolerance, atol=tolerance)


def _kernels(function: Function, *shapes: Sequence[int], dtype: torch.dtype) -> Callable[[TorchGpu], None]:
    def check(gpu: TorchGpu) -> None:
        inputs = [_numbers(shape, dtype) for shape in shapes]
        placed = [*map(gpu, inputs)]
        _compare(_executor(gpu, function, *shapes, dtype=dtype)(*placed), function, *inputs)

    return check


def _chain(x: Any) -> Any:
    """Three kernels, each of which reads all that the one before it wrote."""
    return x.cumsum(0).cumsum(1).flip(0).cumsum(0)


def _stall(gpu: TorchGpu) -> None:
    cuda_torch.stall(torch.device(gpu.device).index, STALL_CYCLES)


def _queued_runs(gpu: TorchGpu, shape: Sequence[int | str], rows: Sequence[int]) -> None:
    inputs = [_numbers((count, 64)) for count in rows]
    placed, outputs = [*map(gpu, inputs)], [gpu(torch.zeros_like(x)) for x in inputs]
    executor = _executor(gpu, _chain, shape, dtype=torch.float32)
    executor(placed[0])
    _stall(gpu)
    for x, out in zip(placed, outputs):
        executor(x, out=out)
    for x, out in zip(inputs, outputs):
        _compare(out, _chain, x)


def _side_stream(gpu: TorchGpu) -> None:
    x = _numbers((48, 64))
    source, placed = gpu(x), gpu(torch.zeros_like(x))
    executor = _executor(gpu, _chain, x.shape, dtype=x.dtype)
    executor.set_input_zero_copy(0, placed)
    executor.run()
    executor.synchronize()
    with gpu.stream():
        _stall(gpu)
        cuda_torch.copy(placed, source)
        executor.run()
    _compare(executor.get_output(0), _chain, x)


def _capture(gpu: TorchGpu) -> None:
    x = _numbers((48, 64))
    placed, out = gpu(torch.zeros_like(x)), gpu(torch.zeros_like(x))
    executor = _executor(gpu, _chain, x.shape, dtype=x.dtype)
    executor(placed, out=out)
    with gpu.capture() as replay:
        executor(placed, out=out)
    cuda_torch.copy(placed, x)
    replay()
    _compare(out, _chain, x)


CHECKS: dict[str, Callable[[TorchGpu], None]] = {
    "pointwise": _kernels(lambda x, y: (x * y.T).tanh(), (300, 200), (200, 300), dtype=torch.float32),
    "reduction": _kernels(lambda x: x.softmax(-1) * 500, (67, 1000), dtype=torch.float32),
    "matmul": _kernels(lambda x, y: (x @ y.T).relu(), (200, 136), (300, 136), dtype=torch.float16),
    "float32 matmul": _kernels(lambda x, y: x @ y, (70, 96), (96, 80), dtype=torch.float32),
    "large matmul": _kernels(lambda x, y: x @ y.T, (1536, 512), (1536, 512), dtype=torch.bfloat16),
    "attention": _kernels(
        lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, *[(48, 128, 64)] * 3, dtype=torch.float16
    ),
    "rebinding under queued replays": functools.partial(
        _queued_runs, shape=(48, 64), rows=[48] * QUEUED_RUNS
    ),
    "side stream": _side_stream,
    "caller's capture": _capture,
    "dynamic size": functools.partial(_queued_runs, shape=("rows", 64), rows=range(33, 33 + QUEUED_RUNS)),
}


def problems(names: Sequence[str], gpu: TorchGpu) -> Iterator[str | None]:
    """Yields None for each check that passes. At the first failure it yields the error, and stops."""
    for name in names:
        torch.manual_seed(0)
        try:
            CHECKS[name](gpu)
        except Exception as error:
            yield " ".join(f"{type(error).__name__}: {error}".split())[:300]
            return
        yield None
