"""Random networks of these ops and views, with shared values, against eager torch: fusion's hard cases."""

import random

import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx


class Eager:
    """torch under the builder's names."""

    def __getattr__(self, name):
        return getattr(F if hasattr(F, name) else torch, name)


def layer(choose, shape):
    """A random function `(ops, x)` from a tensor of rank 4 to another."""
    _, channels, height, width = shape
    dim, size = choose.choice(list(enumerate(shape)))
    other, order = choose.randrange(4), choose.sample(range(4), 4)
    groups = choose.choice([n for n in range(1, channels + 1) if channels % n == 0])
    kernel, stride, count = choose.randint(1, 3), choose.randint(1, 2), choose.randint(1, 7)
    filters = torch.randn(groups * choose.randint(1, 2), channels // groups, kernel, kernel) / kernel
    spreaders = torch.randn(channels, 2, kernel, kernel) / kernel
    matrix, row, column = torch.randn(count, width) / width**0.5, torch.randn(width), torch.randn(channels)
    picks, mask = torch.randint(size, (count,)), torch.rand(height, height) < 0.7
    mode = choose.choice(["nearest", "bilinear"])
    return choose.choice(
        [
            lambda ops, x: x.permute(order),
            lambda ops, x: x.permute(order).reshape(shape),
            lambda ops, x: x.flip(dim).narrow(dim, size // 3, size - size // 3),
            lambda ops, x: ops.cat([x, x.sin()], dim),
            lambda ops, x: ops.pad(x, (1, 0, 0, 2), value=0.5),
            lambda ops, x: x.tanh() * row,
            lambda ops, x: x.sum(dim, keepdim=True),
            lambda ops, x: x - x.amax(sorted({dim, other}), keepdim=True),
            lambda ops, x: x.mean(dim, keepdim=True) * x.amin(other, keepdim=True),
            lambda ops, x: x.var(dim, keepdim=True, correction=0).expand(shape),
            lambda ops, x: x.cumsum(dim),
            lambda ops, x: x.topk(min(count, size), dim)[0],
            lambda ops, x: x.softmax(dim),
            lambda ops, x: ops.layer_norm(x, (width,), row, row, 0.1),
            lambda ops, x: ops.rms_norm(x, (height, width), None, 0.1),
            lambda ops, x: ops.group_norm(ops.pad(x, (0, 1)), groups, column, None, 0.1),
            lambda ops, x: ops.batch_norm(x, column, column.abs() + 1, column, column),
            lambda ops, x: ops.linear(x, matrix, matrix[:, 0]),
            lambda ops, x: ops.linear(x, matrix).relu() * ops.linear(x, -matrix.flip(0)),
            lambda ops, x: x @ x.transpose(2, 3) / width,
            lambda ops, x: (x @ x.transpose(2, 3) / width).softmax(-1) @ x,
            lambda ops, x: ops.scaled_dot_product_attention(x.tanh(), x, x, mask),
            lambda ops, x: ops.scaled_dot_product_attention(x, x.cos(), x, is_causal=True),
            lambda ops, x: ops.conv2d(x, filters, filters[:, 0, 0, 0], stride, kernel // 2, 1, groups),
            lambda ops, x: ops.conv_transpose2d(x, spreaders, None, stride),
            lambda ops, x: ops.max_pool2d(x, kernel, stride, kernel // 2, ceil_mode=True),
            lambda ops, x: ops.avg_pool2d(x, kernel, stride, kernel // 2, count_include_pad=False),
            lambda ops, x: ops.adaptive_avg_pool2d(x, count),
            lambda ops, x: ops.interpolate(x, (count, 2 * width), mode=mode),
            lambda ops, x: x.index_select(dim, picks),
            lambda ops, x: x.index_add(dim, picks, x.index_select(dim, picks.flip(0))),
            lambda ops, x: x.index_fill(dim, picks[:1], 1.0),
        ]
    )


def check_network(seed, device):
    choose, g = random.Random(seed), tx.GraphBuilder()
    torch.manual_seed(seed)
    x = torch.randn([choose.choice(sizes) for sizes in ((1, 2), (1, 3, 4), (1, 5, 8), (1, 6, 16, 19))])
    x = x.permute(choose.sample(range(4), 4))
    pairs = [(x, g.input("x", x.shape))]
    while len(pairs) < 7:
        tensor, value = choose.choice(pairs[-2:] if choose.random() < 0.3 else pairs[-1:])
        function = layer(choose, tuple(tensor.shape))
        tensor, value = function(Eager(), tensor), function(g, value)
        skips = [pair for pair in pairs if pair[0].shape == tensor.shape]
        if skips and choose.random() < 0.3:
            tensor, value = tensor + skips[0][0], value + skips[0][1]
        if tensor.numel() < 5000 and tensor.abs().max() < 30:
            pairs.append((tensor, value))
    expected, outputs = zip(pairs[-1], choose.choice(pairs))
    results = tx.compile(g.build(*outputs), device=device)(x.to(device))
    for actual, wanted in zip(results, expected):
        assert (actual.cpu() - wanted).abs().max() <= 1e-4 * max(1, wanted.abs().max())


@pytest.mark.parametrize("seed", range(30))
def test_a_random_network(seed, device):
    check_network(seed, device)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(30, 130))
def test_a_random_network_with_the_tiles_of_a_gpu(seed, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    check_network(seed, device)
