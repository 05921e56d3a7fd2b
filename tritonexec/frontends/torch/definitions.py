"""Decompositions that torch lacks, or has only in a form that needs a library's fused kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Pair = tuple[Tensor, Tensor]

_MOST_BITS = 32


def _cdist(x: Tensor, y: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    differences = x.unsqueeze(-2) - y.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, differences.ndim - 1)  # Torch 2.11 misreads -1 at size 1.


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
    """A binary search, which settles one bit of the position at each step. NaN sorts last."""
    edges = edges if sorter is None else edges.gather(-1, sorter)
    if not isinstance(values, Tensor):
        values = edges.new_full((), values, dtype=torch.result_type(edges, values))
    found, count = torch.zeros_like(values, dtype=torch.int64), edges.shape[-1]
    for bit in reversed(range(_bits_of(count))):
        tried = found + (1 << bit)
        at = tried.clamp(max=count) - 1
        edge = torch.take(edges, at) if edges.ndim == 1 else edges.gather(-1, at)
        is_too_far = edge > values if right or side == "right" else edge >= values
        found = torch.where((tried <= count) & ~is_too_far, tried, found)
    return found.int() if out_int32 else found


def _bits_of(count: Any) -> int:
    """Enough for any value of a size. One with no upper bound is guarded to fit `_MOST_BITS`."""
    bits = next((n for n in range(_MOST_BITS) if statically_known_true(count < 1 << n)), _MOST_BITS)
    return bits if count < 1 << bits else 63


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    values, positions = (each.narrow(dim, k - 1, 1) for each in torch.atleast_1d(x).sort(dim))
    return (values, positions) if keepdim and x.ndim else (values.squeeze(dim), positions.squeeze(dim))


def _median(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    count = x.shape[dim] if x.ndim else 1
    (middle, at), (_, first_nan) = _kthvalue(x, (count + 1) // 2, dim, keepdim), x.max(dim, keepdim)
    has_nan = x.isnan().any(dim, keepdim)
    return (middle.masked_fill(has_nan, math.nan) if x.is_floating_point() else middle), at.where(
        ~has_nan, first_nan
    )


def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Pair:
    return _of_sorted(
        x, dim, keepdim, lambda rows: ((rows == rows).sum(-1, keepdim=True) - 1).clamp(min=0) // 2
    )


def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Pair:
    """The smallest of the commonest values, and the last place where it stands."""

    def end_of_longest_run(rows: Tensor) -> Tensor:
        position = torch.arange(rows.shape[-1], device=rows.device)
        first = torch.where(rows != rows.roll(1, -1), position, 0).cummax(-1).values
        return (position - first).argmax(-1, keepdim=True)

    return _of_sorted(x, dim, keepdim, end_of_longest_run)


def _of_sorted(x: Tensor, dim: int, keepdim: bool, choose: Callable[[Tensor], Tensor]) -> Pair:
    """The element that `choose` points at in each sorted row, and where it stood."""
    rows, positions = torch.atleast_1d(x).movedim(dim, -1).sort(-1)
    chosen = choose(rows)
    values, positions = (each.gather(-1, chosen).movedim(-1, dim) for each in (rows, positions))
    return (values, positions) if keepdim and x.ndim else (values.squeeze(dim), positions.squeeze(dim))


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def _pdist(x: Tensor, p: float = 2.0) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x.index_select(0, first) - x.index_select(0, second), p, 1)


def for_each(name: str) -> Callable[..., Any]:
    """`_foreach_add` and its kin: the op on each tensor of a list, with each operand or its matching item."""
    plain = name.removeprefix("_foreach_").removesuffix("_")
    one: Any = _FOR_EACH.get(plain) or getattr(torch, plain)

    def definition(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        count = len(next(each for each in args if isinstance(each, list | tuple)))
        if plain.startswith("addc") and len(args) > 3 and torch.is_tensor(args[3]):
            args = (*args[:3], args[3].unbind())
        rows = [[x[at] if isinstance(x, list | tuple) else x for x in args] for at in range(count)]
        if not name.endswith("_"):
            return [one(*row, **kwargs) for row in rows]
        for row in rows:
            row[0].copy_(one(*row, **kwargs))
        return None

    return definition


_FOR_EACH: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "copy": lambda x, source, *_: source,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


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
    """Modes 0, 1 and 2 are sum, mean and max. Padding goes to an extra bag, which is dropped."""
    bags, width = offsets.shape[0] - int(include_last_offset), weight.shape[1]
    bag = torch.searchsorted(offsets, torch.arange(ids.shape[0], device=ids.device), right=True) - 1
    if padding_idx is not None:
        bag = bag.masked_fill(ids == padding_idx % weight.shape[0], bags)
    rows = F.embedding(ids, weight).to(torch.promote_types(weight.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    pooled = rows.new_zeros(bags + 1, width).scatter_reduce(
        0, bag.unsqueeze(1).expand_as(rows), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return (pooled[:bags].to(weight.dtype),)


def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    if min == max:
        raise NotImplementedError("give it `min` and `max`")
    inside = ((x >= min) & (x <= max)).flatten()
    slot = ((x.flatten() - min) * bins / (max - min)).long().clamp(0, bins - 1)
    return torch.zeros(bins, dtype=torch.int64, device=x.device).scatter_add(0, slot, inside.long())


def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor | None = None, *options: Any) -> Tensor:
    """Each group of rows times its own weight. Rows past the last group are zeros."""
    if ends is None or (x.ndim, weights.ndim) != (2, 3):
        raise NotImplementedError("only groups of rows are supported")
    if any(torch.is_tensor(each) for each in options):
        raise NotImplementedError("a bias is not supported")
    rows = torch.arange(x.shape[0], device=x.device).unsqueeze(1)
    group = (ends[:-1] <= rows).sum(1)
    return (
        torch.bmm(x.unsqueeze(1), weights.index_select(0, group)).squeeze(1).masked_fill(rows >= ends[-1], 0)
    )


def max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Replaces torch's during a trace, where that would make every size of its input static."""

    def pair(first: int, given: Any) -> tuple[Any, ...]:
        return (first, *given) if isinstance(given, Sequence) else (first, given)

    window = pair(1, kernel_size), pair(1, stride or kernel_size), pair(0, padding), pair(1, dilation)
    return torch.max_pool2d(input.unsqueeze(-2), *window, ceil_mode).squeeze(-2)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of `nn.MultiheadAttention`, in which any entry of a mask but 0 hides its key."""
    if query is key is value:
        projected = F.linear(query, qkv_weight, qkv_bias).chunk(3, -1)
    else:
        projected = tuple(map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3)))
    q, k, v = (x.unflatten(-1, (heads, width // heads)).transpose(1, 2) for x in projected)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        is_padding_mask = mask_type == 1 and mask.ndim == 2
        scores = scores.masked_fill((mask[:, None, None] if is_padding_mask else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_attn_weights else weights) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""
    qkv_weight, qkv_bias, out_weight, out_bias, use_gelu, norm_first, eps = rest[:7]
    norm1, norm2, linear1, linear2 = (rest[at : at + 2] for at in range(7, 15, 2))
    mask, mask_type, *_ = *rest[15:], None, None

    def attend(x: Tensor) -> Tensor:
        projections = qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *linear1)
        return F.linear(F.gelu(hidden) if use_gelu else hidden.relu(), *linear2)

    for block, (weight, bias) in (attend, norm1), (feed_forward, norm2):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


def _embedding_renorm(weight: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = weight.index_select(0, ids.flatten())
    norms = torch.linalg.vector_norm(rows, norm_type, 1, keepdim=True)
    return weight.index_put(
        (ids.flatten(),), rows.where(~(norms > max_norm), rows * max_norm / (norms + 1e-7))
    )


DEFINITIONS: dict[str, Callable[..., Any]] = {
    "_cdist_forward": _cdist,
    "_embedding_bag": _embedding_bag,
    "_embedding_bag_forward_only": _embedding_bag,
    "_grouped_mm": _grouped_mm,
    "_is_all_true": torch.all,
    "_is_any_true": torch.any,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "addbmm": _addbmm,
    "bilinear": _bilinear,
    "bucketize": lambda values, edges, **options: _searchsorted(edges, values, **options),
    "cdist": _cdist,
    "embedding_bag": _embedding_bag,
    "embedding_renorm": _embedding_renorm,
    "histc": _histc,
    "kthvalue": _kthvalue,
    "mode.default": _mode,
    "nanmedian.default": lambda x: _nanmedian(x.flatten(), 0)[0],
    "nanmedian.dim": _nanmedian,
    "pdist": _pdist,
    "_pdist_forward": _pdist,
    "put": _put,
    "masked_scatter": _masked_scatter,
    "median.default": lambda x: _median(x.flatten(), 0)[0],
    "median.dim": _median,
    "searchsorted": _searchsorted,
    "transformers::grouped_mm_fallback": _grouped_mm,
}
