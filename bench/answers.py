"""Whether a runner's answer is right: about as close to a more precise run as eager's is."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from bench.workloads import Inputs

_WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.float32: torch.float64}


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def relative_error(actual: Tensor, truth: Tensor) -> float:
    """The largest difference over the largest true value. NaN counts as a huge difference."""
    if not truth.is_floating_point():  # Such as indices, which are right or wrong.
        return float(not torch.equal(actual.to(truth.device), truth))
    difference = (actual.to(truth.device, torch.float32) - truth).abs().max().float()
    return float((difference / truth.abs().max()).float().nan_to_num(nan=torch.finfo(torch.float32).max))


class Answer:
    def __init__(self, module: nn.Module, inputs: Inputs) -> None:
        wide_inputs = [x.to(_WIDER.get(x.dtype, x.dtype)) for x in inputs]
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            self._truth = as_tuple(copy.deepcopy(module).float()(*wide_inputs))
        eager = as_tuple(copy.deepcopy(module)(*inputs))
        self._types = [(x.shape, x.dtype) for x in eager]
        self.output_bytes = sum(x.nbytes for x in eager)
        last_place = max((torch.finfo(x.dtype).eps for x in eager if x.is_floating_point()), default=0)
        self.tolerance = max(2 * self._error(eager), last_place, 1e-4)

    def _error(self, outputs: tuple[Tensor, ...]) -> float:
        return max(map(relative_error, outputs, self._truth))

    def judge(self, result: Any) -> dict[str, Any]:
        outputs = as_tuple(result)
        if [(x.shape, x.dtype) for x in outputs] != self._types:
            return {"correct": False}
        error = self._error(outputs)
        return {"error": error, "tolerance": self.tolerance, "correct": error <= self.tolerance}
