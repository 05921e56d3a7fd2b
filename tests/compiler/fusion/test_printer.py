import re

import torch

from tests.compiler.fusion.support import cat, f32, fused
from tests.compiler.support import shaped


def text_of(function, *examples):
    return re.sub(r"  # .*", "", str(fused(function, *examples)))


def test_a_kernel_reads_as_loops_buffers_and_instructions():
    assert text_of(lambda x: x.exp().sum(1), f32(4, 100)).splitlines() == [
        "reduction(i0 < 4; r < 100) @cuda:0",
        "    input0: float32[4, 100], strides [100, 1]",
        "    output0: float32[4], strides [1]",
        "    %0: float32 = input0[i0 * 100 + r]",
        "    %1: float32 = exp(%0)",
        "    %2: float32 = sum(%1)",
        "    output0[i0] = %2",
    ]


def test_guards_and_lookups_are_shown():
    def function(x, rows):
        return cat([x.index_select(0, rows), x])

    text = text_of(function, shaped(5), shaped(3, dtype=torch.int64))
    assert "0 <= (j0 := %0) < 5 if i0 < 3" in text and "input0[i0 - 3] if i0 >= 3" in text
