"""Each family of ops through `tx.compile`, against eager torch."""

from math import inf, nan

import pytest
import torch

import tritonexec as tx
from tests.builder.nn.cases import build, case, check, flags, integers, normal, with_values
from tests.builder.nn.families import FAMILIES, attention

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def run(device):
    def compiled(graph, inputs):
        ex = tx.compile(graph, device=device)
        outputs = ex(*(x.to(device) for x in inputs))
        ex.synchronize()
        return [outputs] if isinstance(outputs, torch.Tensor) else outputs

    return compiled


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Makes the interpreter run the tiles and splits that an H100 would get."""
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_call_matches_eager(family, run):
    check(FAMILIES[family][0], run)


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float16, marks=pytest.mark.core), torch.bfloat16, torch.float64], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_other_float_types(family, dtype, run):
    cases, everyday = FAMILIES[family]
    check(cases[:everyday], run, dtype)


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_every_call_with_the_tiles_of_a_gpu(family, run, gpu_tiles):
    check(FAMILIES[family][0], run)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_everyday_calls_compile_for_a_gpu(family, dtype):
    cases, everyday = FAMILIES[family]
    plan = tx.build(build([each.to(dtype) for each in cases[:everyday]])[0], target="sm_90").plan
    assert plan.launches
    assert all(".target sm_90" in launch.ptx for launch in plan.launches)


long_rows = normal(2, 70001)
late_keys = torch.arange(1100) >= torch.tensor([900, 1100]).view(2, 1, 1, 1)

LARGE = {
    "sum": case("sum", long_rows, 1),
    "columns": case("mean", normal(5003, 3), 0),
    "argmax": case("max", integers(0, 999, 2, 70001).float(), 1),
    "nan": case("min", long_rows.index_fill(1, torch.tensor([40000, 69000]), nan), 1),
    "variance": case("var", long_rows + 50, 1),
    "softmax": case("softmax", torch.cat([torch.full((2, 40000), -inf), long_rows * 9], 1), 1),
    "layer_norm": case("layer_norm", long_rows + 3, (70001,), normal(70001)),
    "group_norm": case("group_norm", normal(1, 6, 70, 71), 2, normal(6), normal(6)),
    "cumsum": case("cumsum", integers(-9, 9, 2, 70001), 1),
    "topk": case("topk", normal(2, 5003), 3),
    "sort": case("sort", with_values(normal(2, 301), nan, inf), stable=True),
    "tiles": case("linear", normal(133, 70), normal(131, 70), normal(131)),
    "deep": case("linear", normal(20, 3001), normal(24, 3001), normal(24)),
    "gemv": case("linear", normal(2, 3001), normal(37, 3001), normal(37)),
    "causal": attention(135, 135, 40, heads=(1, 1), is_causal=True),
    "decode": attention(1, 1100, 64, late_keys, heads=(4, 2), enable_gqa=True),
    "wide_heads": attention(3, 70, 300, flags(3, 70), heads=(1, 1), value_size=530),
    "stem": case("conv2d", normal(1, 3, 30, 30), normal(16, 3, 7, 7), stride=2, padding=3),
    "channels": case("conv2d", normal(1, 64, 7, 7), normal(32, 64, 3, 3), normal(32), padding=1),
}


@pytest.mark.parametrize("name", LARGE)
def test_sizes_past_one_tile(name, run):
    check([LARGE[name]], run)


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.float32, marks=pytest.mark.long)], ids=str
)
@pytest.mark.parametrize("name", LARGE)
def test_sizes_past_one_tile_of_a_gpu(name, dtype, run, gpu_tiles):
    check([LARGE[name]], run, dtype)


@pytest.mark.parametrize(
    "call",
    [
        case("embedding", torch.tensor([0, 5]), normal(5, 3)),
        case("embedding", torch.tensor([-1]), normal(5, 3)),
        case("gather", normal(2, 3), 1, torch.tensor([[0], [3]])),
        case("index", normal(2, 3), [None, torch.tensor([-4])]),
        case("index_select", normal(2, 3), 0, torch.tensor([1 << 32])),
        case("index_copy", normal(2, 3), 0, torch.tensor([2]), normal(1, 3)),
        case("scatter_add", normal(4), 0, torch.tensor([1, -1]), normal(2)),
        case("one_hot", torch.tensor([3]), 3),
    ],
    ids=lambda call: call.name,
)
def test_an_index_out_of_range_is_an_error_and_spoils_nothing(call, device):
    graph, inputs = build([call])
    ex = tx.compile(graph, device=device)
    with pytest.raises(tx.Error, match="out of range"):
        ex(*inputs)
        ex.synchronize()
    valid = call.map(lambda x: x if x.is_floating_point() else torch.zeros_like(x))
    check([valid], lambda _, tensors: [ex(*tensors)])
