"""Every tile that the tuner may choose, at a size that makes it a candidate. `--emulate` runs their PTX."""

import itertools

import pytest
import torch

from tests.compiler.support import checked_plan
from tritonexec.backends.targets import parse_target, target_of
from tritonexec.backends.triton.compilation import OutOfSharedMemory
from tritonexec.compiler.tuning import scheduling

pytestmark = pytest.mark.core
long = pytest.mark.long
HALF = torch.float16


def whole(*shape, dtype=torch.float32):
    return torch.randint(-2, 3, shape).to(dtype)


def attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


def causal(q, k, v):
    attend = getattr(q, "scaled_dot_product_attention", None)
    return (
        attend(k, v, is_causal=True)
        if attend
        else torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    )


@pytest.fixture
def is_h100(request, device):
    """The sizes here reach all of an H100's tiles. Another GPU has other candidates for them."""
    emulated = request.config.getoption("emulate")
    target = target_of(device) if device == "cuda" else parse_target(emulated or "sm_90")
    return (target.capability, target.sm_count) == (90, 132)


def each_candidate(function, inputs, device, monkeypatch, **tolerances):
    """Checks the result under each candidate of every kernel, and returns the tiles that ran."""
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    candidates, offered, tried = scheduling.candidates, [], set()
    expected = function(*(x.float() for x in inputs))
    for choice in itertools.count():

        def only_one(*problem, choice=choice):
            offered.append(found := candidates(*problem))
            return found[min(choice, len(found) - 1) :][:1]

        monkeypatch.setattr(scheduling, "candidates", only_one)
        offered.clear()
        try:
            checked_plan(function, *inputs, device=device, expected=expected, check_dtype=False, **tolerances)
            tried.update(each[choice] for each in offered if choice < len(each))
        except OutOfSharedMemory:  # The tuner drops these.
            pass
        if all(choice + 1 >= len(each) for each in offered):
            return tried


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        pytest.param(lambda x: x * 2, (5000,), id="flat"),
        pytest.param(lambda x: x * 2, (600_001,), id="flat, filling the GPU", marks=long),
        pytest.param(lambda x: x.t() * 2, (70, 130), id="tiled"),
        pytest.param(lambda x: x.t() * 2, (700, 800), id="tiled, filling the GPU", marks=long),
        pytest.param(lambda x: x.t() * 2, (5000, 3), id="interleaved"),
        pytest.param(lambda x: (x.softmax(-1), x.argmax(-1)), (3, 5000), id="rows"),
        pytest.param(lambda x: (x.softmax(-1), x.cumsum(-1)), (2200, 100), id="many rows", marks=long),
        pytest.param(lambda x: (x.softmax(-1), x.cumsum(-1)), (3, 17000), id="long rows", marks=long),
        pytest.param(lambda x: x.sum(0), (100, 70), id="columns"),
    ],
)
def test_streaming_kernels(function, shape, device, monkeypatch):
    assert len(each_candidate(function, [whole(*shape)], device, monkeypatch, rtol=1e-5, atol=1e-7)) > 1


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "largest"),
    [
        (70, 70, 200, torch.float32, 16),
        pytest.param(550, 520, 64, torch.float32, 64, marks=long),
        pytest.param(40, 1100, 2048, HALF, 64, marks=long),
        pytest.param(500, 600, 256, torch.bfloat16, 128, marks=long),
    ],
    ids=str,
)
def test_products(m, n, k, dtype, largest, device, monkeypatch, is_h100):
    inputs = whole(m, k, dtype=dtype), whole(n, k, dtype=dtype)
    tried = each_candidate(
        lambda x, w: (x @ w.t()).clamp(-99, 99), inputs, device, monkeypatch, rtol=0, atol=0
    )
    assert len(tried) > 2 and (not is_h100 or max(each.blocks[0] for each in tried) >= largest)


@long
def test_products_that_fill_the_gpu(device, monkeypatch, is_h100):
    inputs = whole(1500, 128, dtype=HALF), whole(1528, 128, dtype=HALF)
    tried = each_candidate(lambda x, w: (x @ w.t()).relu(), inputs, device, monkeypatch, rtol=0, atol=0)
    if is_h100:
        assert any(each.blocks[:2] == (128, 128) and not each.persistent_programs for each in tried)
        assert {each.blocks[1] for each in tried if each.persistent_programs} == {128, 256}


@pytest.mark.parametrize(
    ("function", "heads", "length", "depth", "width", "dtype"),
    [
        (attention, 1, 150, 24, 24, torch.float32),
        pytest.param(causal, 22, 150, 64, 64, HALF, marks=long),
        pytest.param(attention, 33, 128, 64, 32, HALF, marks=long),
        pytest.param(attention, 33, 128, 128, 16, torch.bfloat16, marks=long),
    ],
)
def test_attention(function, heads, length, depth, width, dtype, device, monkeypatch, is_h100):
    inputs = [torch.randn(heads, length, size).to(dtype) for size in (depth, depth, width)]
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4)
    tried = each_candidate(function, inputs, device, monkeypatch, rtol=tolerance, atol=tolerance)
    assert len(tried) > 1 and (not is_h100 or {each.blocks[0] for each in tried} == {16, 64, 128})
