"""What has to be one kernel is one kernel, with the schedule of a GPU, and needs no arena."""

import pytest
import torch

import tritonexec as tx

ROWS, IMAGE, HEADS = (256, 768), (8, 64, 28, 28), (2, 12, 512, 64)
CHANNELS = (64,)

ONE_KERNEL = {
    "softmax": (lambda x, mask: (x * 0.5 + mask).softmax(-1), ROWS, ROWS),
    "softmax down columns": (lambda x: x.softmax(0), ROWS),
    "log_softmax": (lambda x: x.log_softmax(-1), ROWS),
    "add, layer_norm": (lambda x, y, w: (x + y).layer_norm((768,), w, w), ROWS, ROWS, (768,)),
    "rms_norm": (lambda x, w: x.rms_norm((768,), w), ROWS, (768,)),
    "group_norm, silu": (lambda x, w: x.group_norm(32, w, w).silu(), IMAGE, CHANNELS),
    "instance_norm": (lambda x: x.instance_norm(), IMAGE),
    "batch_norm, relu": (lambda x, w: x.batch_norm(w, w, w, w).relu(), IMAGE, CHANNELS),
    "var_mean": (lambda x: x.var_mean(-1), ROWS),
    "max with positions": (lambda x: x.abs().max(-1), ROWS),
    "logsumexp": (lambda x: x.logsumexp(-1) * 2, ROWS),
    "linear, gelu, add": (lambda x, w, b, y: x.linear(w, b).gelu() + y, ROWS, (768, 768), (768,), ROWS),
    "gemv, silu": (lambda x, w: x.linear(w).silu(), (1, 768), (4096, 768)),
    "attention": (lambda q, k: q.scaled_dot_product_attention(k, k, is_causal=True), HEADS, HEADS),
    "grouped attention": (
        lambda q, k: q.scaled_dot_product_attention(k, k, enable_gqa=True).transpose(1, 2).flatten(2),
        HEADS,
        (2, 4, 512, 64),
    ),
    "capped attention": (lambda q, k: ((q @ k.mT / 30).tanh() * 30).softmax(-1) @ k, HEADS, HEADS),
    "conv, add, relu": (
        lambda x, w, b: (x.conv2d(w, b, padding=1) + x).relu(),
        IMAGE,
        (64, 64, 3, 3),
        CHANNELS,
    ),
    "depthwise": (lambda x, w: x.conv2d(w, padding=1, groups=64).relu6(), IMAGE, (64, 1, 3, 3)),
    "max_pool": (lambda x: x.relu().max_pool2d(3, 2, 1), IMAGE),
    "avg_pool": (lambda x: x.avg_pool2d(3, 2, 1, count_include_pad=False), IMAGE),
    "global pool": (lambda x: x.adaptive_avg_pool2d(1).flatten(1), IMAGE),
    "nearest": (lambda x: x.interpolate(scale_factor=2) + 1, IMAGE),
    "bilinear": (lambda x: x.interpolate((50, 50), mode="bilinear"), IMAGE),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    function, *shapes = ONE_KERNEL[name]
    g = tx.GraphBuilder()
    result = function(*(g.input(f"x{i}", shape, torch.float16) for i, shape in enumerate(shapes)))
    plan = tx.compile(g.build(*(result if isinstance(result, tuple) else [result])), device=device).plan
    assert (len(plan.launches), plan.arena_bytes) == (1, 0)
