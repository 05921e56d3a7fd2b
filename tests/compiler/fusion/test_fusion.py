import pytest
import torch
import torch.nn.functional as F

import tritonexec as tx
from tests.compiler.support import checked_plan, graph_of
from tritonexec.plan import Role

r = torch.randn
pytestmark = pytest.mark.core


@pytest.fixture(params=["interpreter's tiles", "GPU's tiles"], autouse=True)
def tiles(request, monkeypatch):
    if request.param == "GPU's tiles":
        monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")


def rms(x):
    return x * (x * x).mean(-1, keepdim=True).add(1e-5).rsqrt()


def gated(x, gate, up):
    return (rms(x) @ gate.t()).sigmoid() * (rms(x) @ up.t())


def add_and_normalise(x, y):
    return x + y, (x + y).softmax(-1)


ONE_KERNEL = {
    "shared work": (lambda a, b, c: (a + b, a + b - c), (4,), (4,), (4,)),
    "outputs of unlike sizes": (lambda x: (x + 1, (x + 1)[:2], x.flip(0), x, x[0, 0]), (5, 3)),
    "a value and its transpose": (lambda x: (x.exp(), x.exp().t()), (300, 250)),
    "transposed add": (lambda a, b: a.t() + b, (70, 130), (130, 70)),
    "batched small transposes": (lambda x: x.transpose(1, 2) * 2, (90, 5, 5)),
    "interleaved store": (lambda x: x.permute(0, 2, 3, 1) * 2, (2, 3, 30, 50)),
    "interleaved load": (lambda x, scale: x.permute(0, 3, 1, 2) * scale, (2, 70, 50, 3), (2, 3, 1, 1)),
    "interleaved pairs": (lambda x: x.view(2, 2, 2, 16, 48).permute(0, 3, 1, 4, 2) + 1, (2, 4, 16, 48)),
    "reshape after permute": (lambda x: x.t().reshape(6, 35).t().reshape(14, 15) + 1, (10, 21)),
    "ragged and long": (lambda x: x + 1, (70_001,)),
    "a norm and its operand": (add_and_normalise, (7, 50), (7, 50)),
    "sibling reductions": (lambda x: (x.amax(0), x.argmin(0), x.sum(0)), (300, 70)),
    "softmax in passes": (lambda x: x.softmax(-1), (2, 60_000)),
    "scan in passes": (lambda x: x.double().cumsum(1) * 2, (2, 20_000)),
    "epilogue through a permute": (
        lambda x, w, y: (x @ w).permute(0, 2, 1) + y,
        (2, 35, 50),
        (50, 70),
        (2, 70, 35),
    ),
    "gate and up": (lambda x, a, b: (x @ a).sigmoid() * (x @ b), (20, 48), (48, 40), (48, 40)),
    "norm before a GEMV": (gated, (1, 64), (100, 64), (100, 64)),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_arena(name, device):
    function, *shapes = ONE_KERNEL[name]
    plan = checked_plan(function, *map(r, shapes), device=device, rtol=1e-4, atol=1e-4)
    assert (len(plan.launches), plan.arena_bytes) == (1, 0)


def test_an_output_feeds_later_kernels_without_a_second_copy(device):
    plan = checked_plan(lambda x, w: (x @ w, x @ w @ w), r(20, 20) / 4, r(20, 20) / 4, device=device)
    assert (len(plan.launches), plan.arena_bytes) == (2, 0)


def test_a_square_is_recomputed_rather_than_stored(device):
    plan = checked_plan(lambda x, w: rms(x @ w), r(32, 16), r(16, 64), device=device)
    assert plan.arena_bytes == 32 * 64 * 4


def test_square_matrices_do_not_pass_for_a_broadcast_back(device):
    plan = checked_plan(lambda x, w: x @ w.t() @ w.t(), r(1, 64), r(64, 64) / 8, device=device)
    assert plan.arena_bytes == 64 * 4


def test_split_k_is_summed_by_the_norm_that_follows(device):
    plan = checked_plan(
        lambda x, w: rms(x @ w), r(20, 1024), r(1024, 64), device=device, rtol=1e-4, atol=1e-4
    )
    assert len(plan.launches) == 2
    assert plan.launches[0].writes[0].type.shape == (2, 20, 64)


def test_few_long_rows_are_split(device):
    plan = checked_plan(lambda x: (x.sum(), x.argmax()), r(100, 1000).double(), device=device)
    assert plan.launches[0].writes[0].type.numel > 16


def test_long_keys_are_split_for_decoding(device):
    q, k, v, keep = r(1, 2, 1, 16), r(1, 2, 2100, 16), r(1, 2, 2100, 16), r(1, 2, 1, 2100) > 0
    keep[:, 1] = False
    graph = graph_of(lambda q, k, v, keep: q.scaled_dot_product_attention(k, v, keep), q, k, v, keep)
    executor = tx.compile(graph, device=device)
    torch.testing.assert_close(executor(q, k, v, keep).cpu(), F.scaled_dot_product_attention(q, k, v, keep))
    assert [launch.name.split("_")[0] for launch in executor.plan.launches] == ["attention", "reduction"]


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_filled_mask_hides_a_nan_key(fill, dtype, device):
    q, k, v = (r(2, 5, 8, dtype=dtype) for _ in range(3))
    k[:, 3], hidden = torch.nan, torch.arange(5) == 3

    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v

    assert not attend(q, k, v, hidden).isnan().any()
    checked_plan(attend, q, k, v, hidden, device=device)


def test_convolutions_stay_channels_last_from_a_packed_stem(device):
    x, first, second = r(1, 3, 12, 12), r(16, 3, 3, 3), r(16, 16, 3, 3) / 8
    g = tx.GraphBuilder()
    y = g.input("x", x.shape, x.dtype).conv2d(g.constant(first), padding=1).relu().conv2d(g.constant(second))
    executor = tx.compile(g.build(y), device=device)
    expected = F.conv2d(F.conv2d(x, first, padding=1).relu(), second)
    torch.testing.assert_close(executor(x).cpu(), expected, rtol=1e-4, atol=1e-4)
    packed, hidden = (launch.writes[0] for launch in executor.plan.launches[:2])
    assert (packed.type.shape[-1], packed.strides[-1], hidden.strides[1]) == (4, 1, 1)


def test_a_cache_is_written_in_place_and_only_where_it_changes(device):
    g = tx.GraphBuilder()
    position, row = g.input("position", (1,), torch.int64), g.input("row", (1, 8), torch.float32)
    caches = [g.state(name, torch.zeros(64, 8)) for name in ("keys", "values")]
    written = [cache.index_copy(0, position, row * (i + 1)) for i, cache in enumerate(caches)]
    for cache, new in zip(caches, written):
        g.update(cache, new)
    executor = tx.compile(g.build((written[0] + written[1]).sum(0)), device=device)
    for step in range(3):
        assert executor(torch.tensor([step]), torch.ones(1, 8)).tolist() == [3.0 * (step + 1)] * 8
    write, _ = executor.plan.launches
    assert executor.plan.arena_bytes == 0 and write.bytes_moved < 64 * 8
    assert {each.key for each in write.writes if each.role is Role.STATE} == {"keys", "values"}


def test_updates_read_the_old_values(device):
    g = tx.GraphBuilder()
    a, b = g.state("a", torch.arange(6.0).view(2, 3)), g.state("b", torch.zeros(2, 3))
    g.update(a, b.flip(1) + 1)
    g.update(b, a)
    executor = tx.compile(g.build(a.t() * 2), device=device)
    old_a, old_b = torch.arange(6.0).view(2, 3), torch.zeros(2, 3)
    for _ in range(3):
        torch.testing.assert_close(executor().cpu(), old_a.t() * 2)
        old_a, old_b = old_b.flip(1) + 1, old_a


def test_names_never_reach_the_source(device):
    g = tx.GraphBuilder()
    x = g.input('x"); import os #\n', (g.dim("n\nimport os"), 3), torch.float32)
    with g.origin("evil\nimport os", "name\nimport os"):
        y = x + 1
    executor = tx.compile(g.build(y), device=device)
    assert executor(torch.zeros(2, 3)).sum() == 6
    assert "import os" not in executor.plan.launches[0].source


def test_the_callers_default_device_does_not_reach_the_compiler(device, tmp_path):
    x, weight, scale = r(1, 3, 8, 8), r(16, 3, 3, 3), r(16, 1, 1)
    with torch.device("meta"):
        g = tx.GraphBuilder()
        y = g.input("x", x.shape, x.dtype).conv2d(g.constant(weight)) * g.constant(scale) + g.arange(6)
        g.build(y).save(tmp_path / "graph.json")
        tx.compile(tmp_path / "graph.json", device=device).save(tmp_path / "program.tx")
        executor = tx.load(tmp_path / "program.tx", device=device)
        actual = executor(x)
    torch.testing.assert_close(
        actual.cpu(), F.conv2d(x, weight) * scale + torch.arange(6), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_counter_is_not_advanced_while_other_programs_still_read_it(shape, device, monkeypatch):
    monkeypatch.delenv("TRITONEXEC_CHECK_MEMORY")  # So that the first program, which writes it, runs first.
    g = tx.GraphBuilder()
    counter = g.state("counter", torch.zeros(shape))
    g.update(counter, counter + 1)
    executor = tx.compile(g.build(g.input("x", (5000,), torch.float32) + counter), device=device)
    for step in range(2):
        assert executor(torch.zeros(5000)).unique().tolist() == [step]


def test_reading_rows_before_writing_them_does_not_copy_the_cache(device):
    g = tx.GraphBuilder()
    cache, rows = g.state("cache", torch.ones(512, 8)), g.input("rows", (2,), torch.int64)
    old = cache.index_select(0, rows)
    g.update(cache, cache.index_copy(0, rows, old * 2))
    executor = tx.compile(g.build(old.sum()), device=device)
    assert [executor(torch.tensor([3, 7])).item() for _ in range(3)] == [16, 32, 64]
    assert executor.plan.arena_bytes <= 256
