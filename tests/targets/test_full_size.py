"""The main kinds of kernel at real sizes fit the registers of the GPUs whose costs no other test counts."""

import pytest
import torch

import tritonexec as tx
from tests.compiler.support import graph_of, shaped

pytestmark = pytest.mark.long

CACHE = shaped(1, 8, 8192, 128)


def causal(q, k, v):
    return q.scaled_dot_product_attention(k, v, is_causal=True)


def convolution(x):
    weight = x.builder.constant(torch.randn(128, 128, 3, 3).half())
    return x.permute(0, 3, 1, 2).conv2d(weight, padding=1).relu()


KERNELS = {
    "product": (lambda x, w, b: x.linear(w, b).gelu(), shaped(4096, 768), shaped(3072, 768), shaped(3072)),
    "few rows": (lambda x, w: x.rms_norm((2048,)).linear(w), shaped(8, 2048), shaped(8192, 2048)),
    "GEMV": (lambda x, w: x.rms_norm((2048,)).linear(w), shaped(1, 2048), shaped(8192, 2048)),
    "convolution": (convolution, shaped(32, 28, 28, 128)),
    "prefill": (causal, *[shaped(1, 32, 4096, 128)] * 3),
    "decode": (
        lambda q, k, v: q.scaled_dot_product_attention(k, v, enable_gqa=True),
        shaped(1, 32, 1, 128),
        CACHE,
        CACHE,
    ),
    "norm": (lambda x, y: (x + y).layer_norm((4096,)), *[shaped(16384, 4096)] * 2),
    "softmax": (lambda x: x.softmax(-1), shaped(512, 131072)),
    "transpose": (lambda a, b: a.t() + b, *[shaped(8192, 8192)] * 2),
}


@pytest.mark.parametrize("target", ["sm_75", "sm_100", "sm_103", "sm_120", "sm_121"])
@pytest.mark.parametrize("name", KERNELS)
def test_no_spills(name, target):
    launches = tx.build(graph_of(*KERNELS[name]), target=target).plan.launches
    assert launches and not any(each.binary.spilled_bytes for each in launches)


def test_a_float32_head_that_spills_whole_is_taken_by_halves():
    graph = graph_of(causal, *[shaped(1, 32, 4096, 128, dtype=torch.float32)] * 3)
    (launch,) = tx.build(graph, target="sm_100").plan.launches
    assert not launch.binary.spilled_bytes
