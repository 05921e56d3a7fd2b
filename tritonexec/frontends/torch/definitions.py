"""Decompositions that torch lacks, or has only in a form that needs a library's fused kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Pair = tuple[Tensor, Tensor]


def _distances(x: Tensor, y: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, -1)


def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result = (torch.einsum("...i,oij->...oj", x, weight) * y.unsqueeze(-2)).sum(-1)
    return result if bias is None else result + bias


def _addbmm(x: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if source.numel() == 0:
        return x.clone()
    order = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[order].view(x.shape), x)


def _searchsorted(
    edges: Tensor,
    values: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """A binary search that finds the answer's bits from the top. NaN sorts last."""
    edges = edges if sorter is None else edges.gather(-1, sorter)
    if not isinstance(values, Tensor):
        values = edges.new_full((), values, dtype=torch.result_type(edges, values))
    found, count = torch.zeros_like(values, dtype=torch.int64), int(edges.shape[-1])
    for bit in reversed(range(count.bit_length())):
        tried = found + (1 << bit)
        at = tried.clamp(max=count) - 1
        edge = torch.take(edges, at) if edges.ndim == 1 else edges.gather(-1, at)
        is_before = edge > values if right or side == "right" else edge >= values
        found = torch.where((tried <= count) & ~is_before, tried, found)
    return found.int() if out_int32 else found


def _kth(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, positions = (each.narrow(dim, k - 1, 1) for each in torch.atleast_1d(x).sort(dim))
    return (values, positions) if keepdim and x.ndim else (values.squeeze(dim), positions.squeeze(dim))


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    count = x.shape[dim] if x.ndim else 1
    (middle, at), (_, first_nan) = _kth(x, (count + 1) // 2, dim, keepdim), x.max(dim, keepdim)
    has_nan = x.isnan().any(dim, keepdim)
    return (middle.masked_fill(has_nan, math.nan) if x.is_floating_point() else middle), at.where(
        ~has_nan, first_nan
    )


def _doubling(parts: list[Tensor], dim: int, join: Callable[..., list[Tensor]]) -> list[Tensor]:
    """A running combination, in as many steps as the length has bits."""
    length, reach = int(parts[0].shape[dim]) if parts[0].ndim else 1, 1
    while reach < length:
        earlier, later = ([x.narrow(dim, start, length - reach) for x in parts] for start in (0, reach))
        parts = [torch.cat([x.narrow(dim, 0, reach), y], dim) for x, y in zip(parts, join(earlier, later))]
        reach *= 2
    return [each.clone() for each in parts]


def _running(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, int], list[Tensor]]:
    def join(earlier: list[Tensor], later: list[Tensor]) -> list[Tensor]:
        takes_later = beats(later[0], earlier[0]) | later[0].isnan()
        return [new.where(takes_later, old) for old, new in zip(earlier, later)]

    return lambda x, dim: _doubling([x, torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1], dim, join)


def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return _doubling([wide], dim, lambda earlier, later: [torch.logaddexp(earlier[0], later[0])])[0].to(
        x.dtype
    )


def _embedding_bag(
    weight: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor]:
    """Modes 0, 1 and 2 are sum, mean and max. Padding goes to one more bag, which is dropped."""
    bags, width = offsets.shape[0] - include_last_offset, weight.shape[1]
    bag = torch.searchsorted(offsets, torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    if padding_idx is not None:
        bag = bag.masked_fill(ids == padding_idx % weight.shape[0], bags)
    rows = F.embedding(ids, weight).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    pooled = rows.new_zeros(bags + 1, width).scatter_reduce(
        0, bag.unsqueeze(1).expand_as(rows), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return (pooled[:bags].to(weight.dtype),)


def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise NotImplementedError("it needs a range")
    inside = ((x >= min) & (x <= max)).flatten()
    slot = ((x.flatten() - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=torch.int64, device=x.device).scatter_add(0, slot, inside.long())


def _grouped_product(x: Tensor, weights: Tensor, ends: Tensor | None = None, *_: Any) -> Tensor:
    """A mixture of experts, whose runs of rows each have their own weight. All weights meet all rows here."""
    if ends is None or (x.ndim, weights.ndim) != (2, 3):
        raise NotImplementedError("only groups of rows are supported")
    group = torch.searchsorted(ends, torch.arange(x.shape[0], device=x.device), right=True).unsqueeze(1)
    chosen = group.clamp(max=weights.shape[0] - 1).expand(1, -1, weights.shape[2])
    return (x @ weights).gather(0, chosen)[0].masked_fill(group == weights.shape[0], 0)


def _lstm_step(gates: Tensor, cell: Tensor) -> Pair:
    enter, forget, fresh, leave = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * fresh.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _lstm_cell(x: Tensor, state: Pair, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Pair:
    return _lstm_step(F.linear(x, w_x, b_x) + F.linear(state[0], w_h, b_h), state[1])


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Tracing torch's own fixes every size of its input."""

    def pair(first: int, given: Any) -> tuple[Any, ...]:
        return (first, *given) if isinstance(given, Sequence) else (first, given)

    window = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return torch.max_pool2d(input.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def lstm(x: Tensor, state: Pair, weights: Sequence[Tensor], *options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Torch's own decomposition calls on oneDNN, or in 2.11 gives the last state an axis too many."""
    if torch.is_tensor(state):
        raise NotImplementedError("packed sequences are not supported")
    has_biases, layers, dropout, training, bidirectional, batch_first = options
    directions, time, last = 1 + bidirectional, int(batch_first), []
    count = len(weights) // (layers * directions)
    for layer in range(layers):
        x, passes = F.dropout(x, dropout, training) if layer else x, []
        for at, order in zip(range(layer * directions, (layer + 1) * directions), (1, -1)):
            w_x, w_h, *rest = weights[at * count : (at + 1) * count]
            b_x, b_h, *projection = rest if has_biases else (None, None, *rest)
            hidden, cell, steps = state[0][at], state[1][at], []
            for gates in F.linear(x, w_x, b_x).unbind(time)[::order]:
                hidden, cell = _lstm_step(gates + F.linear(hidden, w_h, b_h), cell)
                hidden = functools.reduce(F.linear, projection, hidden)  # type: ignore[arg-type]
                steps.append(hidden)
            passes.append(torch.stack(steps[::order], time))
            last.append((hidden, cell))
        x = torch.cat(passes, -1)
    return x, torch.stack([hidden for hidden, _ in last]), torch.stack([cell for _, cell in last])


def _gru_cell(x: Tensor, state: Tensor, w_x: Tensor, w_h: Tensor, b_x: Any = None, b_h: Any = None) -> Tensor:
    given, held = F.linear(x, w_x, b_x).chunk(3, -1), F.linear(state, w_h, b_h).chunk(3, -1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    fresh = (given[2] + reset * held[2]).tanh()
    return (state - fresh) * keep + fresh


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "_cdist_forward": _distances,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_grouped_mm": _grouped_product,
    "addbmm": _addbmm,
    "bilinear": _bilinear,
    "bucketize": lambda values, edges, **options: _searchsorted(edges, values, **options),
    "cdist": _distances,
    "cummax": _running(torch.ge),
    "cummin": _running(torch.le),
    "embedding_bag": _embedding_bag,
    "gru_cell": _gru_cell,
    "histc": _histogram,
    "kthvalue": _kth,
    "logcumsumexp": _logcumsumexp,
    "lstm.input": lstm,
    "lstm_cell": _lstm_cell,
    "masked_scatter": _masked_scatter,
    "median.default": lambda x: _median(x.flatten(), 0)[0],
    "median.dim": _median,
    "searchsorted": _searchsorted,
    "transformers::grouped_mm_fallback": _grouped_product,
}
