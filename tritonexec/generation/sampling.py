"""Picks each row's next token in two kernels, with no sort.

The token with the highest score plus Gumbel noise is a draw from the softmax. So a draw from the tokens that
top-k, top-p and min-p leave is the best of those by the same noise. The first kernel computes scores, noise,
and the maximum of each group of neighbours. The second has one program a row. It drops the groups that cannot
hold one of the top k, and searches the rest.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritonexec.custom.op import custom_op

# The entries of the tensor of settings.
SETTINGS = ("temperature", "top_k", "top_p", "log_min_p", "repetition_penalty", "noise")
NO_TOKEN = -1  # For a row with a NaN or an infinite logit, or with no finite one.

GROUP = tl.constexpr(128)
_LOWEST = tl.constexpr(float("-inf"))
_HIGHEST = tl.constexpr(float("inf"))


@triton.jit
def _score(seeds, logits, seen, settings, scores, noisy, maxima, size, groups, batch, ROWS: tl.constexpr):
    row = tl.program_id(1)
    group = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)
    at, inside = row * size + token, token < size
    score, penalty = tl.load(logits + at, inside, 0).to(tl.float32), tl.load(settings + 4)
    penalised = tl.where(score < 0, score * penalty, tl.div_rn(score, tl.broadcast_to(penalty, score.shape)))
    score = tl.where(tl.load(seen + at, inside, 0) != 0, penalised, score) / tl.load(settings)
    score = tl.where(inside, tl.where(score == score, score, _HIGHEST), _LOWEST)
    uniform = ((tl.randint(tl.load(seeds + row), token) & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31
    gumbel = -tl.log(-libdevice.log1p(-tl.minimum(uniform, 1 - 2.0**-24)))
    tl.store(scores + at, score, inside)
    tl.store(noisy + at, score + gumbel * tl.load(settings + 5), inside)
    tl.store(maxima + row * groups + group, tl.max(score, 1), group < groups)


@triton.jit
def _tile(values, size, live, count, start, ROWS: tl.constexpr):
    """The values and positions of some of the `count` groups that `live` lists, or of all groups."""
    slot = start + tl.arange(0, ROWS)
    group = slot if live is None else tl.load(live + slot, slot < count, 0)
    at = group[:, None] * GROUP + tl.arange(0, GROUP)
    return tl.load(values + at, (slot < count)[:, None] & (at < size), _LOWEST), at


@triton.jit
def _threshold(values, size, live, count, k, low, high, ROWS: tl.constexpr):
    """The k-th largest value, between these bounds. Each step of the bisection moves a bound onto a value."""
    while low < high:
        middle = tl.minimum(tl.maximum(low, -3e38) / 2 + high / 2, high)
        middle = tl.where(middle > low, middle, high)
        reached, above, below = 0, _HIGHEST, _LOWEST
        for start in range(0, count, ROWS):
            tile, _ = _tile(values, size, live, count, start, ROWS)
            reached += tl.sum((tile >= middle).to(tl.int32))
            above = tl.minimum(above, tl.min(tl.where(tile >= middle, tile, _HIGHEST)))
            below = tl.maximum(below, tl.max(tl.where(tile < middle, tile, _LOWEST)))
        low = tl.where(reached >= k, above, low)
        high = tl.where(reached == k, above, tl.where(reached < k, below, high))
    return low


@triton.jit
def _search(scores, noisy, size, live, count, top, kept, floor, pivot, ROWS: tl.constexpr):
    """The mass of scores that reach `kept` and pass `pivot`, and a draw from those that reach `floor`."""
    mass = tl.zeros((ROWS, GROUP), tl.float32)
    best, token = tl.full((ROWS, GROUP), _LOWEST, tl.float32), tl.zeros((ROWS, GROUP), tl.int32)
    for start in range(0, count, ROWS):
        score, at = _tile(scores, size, live, count, start, ROWS)
        key, _ = _tile(noisy, size, live, count, start, ROWS)
        counts = (score >= kept) & (score > pivot)
        mass += tl.where(counts, tl.exp(score - top), 0.0)
        wins = counts & (score >= floor) & (key > best)
        best, token = tl.where(wins, key, best), tl.where(wins, at, token)
    return tl.sum(mass), tl.min(tl.where(best == tl.max(best), token, size))


@triton.jit
def _choose(
    scores,
    noisy,
    maxima,
    settings,
    tokens,
    live,
    size,
    groups,
    batch,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0)
    scores, noisy, maxima, live = (
        scores + row * size,
        noisy + row * size,
        maxima + row * groups,
        live + row * GROUPS,
    )
    k, top_p = tl.load(settings + 1).to(tl.int32), tl.load(settings + 2)
    group = tl.arange(0, GROUPS)
    largest = tl.load(maxima + group, group < groups, _LOWEST)
    top = tl.max(largest)
    kept = tl.where(k == 1, top, _LOWEST)
    if (k > 1) & (k <= groups):
        kept = _threshold(
            maxima, groups, None, tl.cdiv(groups, GROUP), k, kept, top, (GROUPS + GROUP - 1) // GROUP
        )

    is_live = (largest >= kept) & (group < groups)
    before = tl.cumsum(is_live.to(tl.int32), 0)
    count = tl.max(before)
    tl.store(live + tl.where(is_live, before - 1, count + group - before), group)
    tl.debug_barrier()
    if (k > 1) & (k < size):
        kept = _threshold(scores, size, live, count, k, kept, top, ROWS)

    # Top-p leaves a token if the tokens above it have less than that share. If not, one of them is drawn.
    floor = top + tl.load(settings + 3)
    total, token = _search(scores, noisy, size, live, count, top, kept, floor, _LOWEST, ROWS)
    is_open = (top_p < 1) & (tl.abs(top) < _HIGHEST)
    while is_open:
        pivot = tl.load(scores + token)
        mass, better = _search(scores, noisy, size, live, count, top, kept, floor, pivot, ROWS)
        is_open = (mass >= top_p * total) & (pivot < top)
        token = tl.where(is_open, better, token)
    tl.store(tokens + row, tl.where(tl.abs(top) < _HIGHEST, token, -1).to(tl.int64))


def _groups(size: int) -> int:
    return triton.cdiv(size, GROUP.value)


score = custom_op(
    _score,
    name="tritonexec.score",
    outputs=lambda _, x, *__: [
        *[(x.shape, torch.float32)] * 2,
        ((x.shape[0], _groups(x.shape[1])), torch.float32),
    ],
    arguments=lambda _, x, *__: {
        "size": x.shape[1],
        "groups": _groups(x.shape[1]),
        "batch": x.shape[0],
        "ROWS": 8,
    },
    grid=lambda args: (triton.cdiv(args["groups"], args["ROWS"]), args["batch"]),
)
choose = custom_op(
    _choose,
    name="tritonexec.choose",
    outputs=lambda x, *_: [
        ((x.shape[0], 1), torch.int64),
        ((x.shape[0], triton.next_power_of_2(_groups(x.shape[1]))), torch.int32),
    ],
    arguments=lambda x, *_: {
        "size": x.shape[1],
        "groups": _groups(x.shape[1]),
        "batch": x.shape[0],
        "GROUPS": triton.next_power_of_2(_groups(x.shape[1])),
        "ROWS": min(triton.next_power_of_2(_groups(x.shape[1])), 64),
    },
    grid=lambda args: (args["batch"],),
    num_warps=16,
    num_stages=1,
)
OPS = (score, choose)


def next_tokens(logits: torch.Tensor, seen: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """`seen` marks the tokens that the repetition penalty applies to. The result has the shape [rows, 1]."""
    seeds = torch.randint(1 << 62, logits.shape[:1], device=logits.device)
    return choose(*score(seeds, logits, seen, settings), settings)[0]
