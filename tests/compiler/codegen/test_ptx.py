"""What the kernels become on a GPU, read from PTX that is compiled without one."""

import re

import pytest
import torch

import tritonexec as tx
from tests.compiler.support import global_accesses, graph_of, shaped
from tritonexec.plan import Role

F32, U8 = torch.float32, torch.uint8
targets = pytest.mark.parametrize("target", ["sm_80", "sm_90"])


def launches(function, *examples, target="sm_90"):
    return tx.build(graph_of(function, *examples), target=target).plan.launches


def rope(x, cos, sin):
    x = x.view(8, 2048, 32, 128).transpose(1, 2)
    return x * cos + x.builder.cat([-x[..., 64:], x[..., :64]], -1) * sin


STREAMS = {
    "add_sub": (lambda a, b, c: (a + b, a + b - c), *[shaped(1 << 26, dtype=F32)] * 3),
    "bias_gelu": (lambda x, b: (x + b).gelu(), shaped(16384, 4096), shaped(4096)),
    "transpose_add": (lambda a, b: a.t() + b, *[shaped(8192, 8192)] * 2),
    "pixel_shuffle": (lambda x: x.pixel_shuffle(2).relu(), shaped(16, 64, 256, 256)),
    "planes": (lambda x: (x.permute(0, 3, 1, 2) / 255).to(torch.float16), shaped(256, 512, 512, 3, dtype=U8)),
    "rope": (rope, shaped(8, 2048, 4096), *[shaped(2048, 128)] * 2),
    "layer_norm": (lambda x, y: (x + y).layer_norm((4096,)), *[shaped(16384, 4096)] * 2),
    "wide_softmax": (lambda x: x.softmax(-1), shaped(512, 131072)),
    "past_2_31": (lambda x: x + 1, shaped(2**31 + 16, dtype=torch.int8)),
}


@targets
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.core] * (n != "rope")) for n in STREAMS])
def test_streams_use_only_128_bit_accesses(name, target):
    (launch,) = launches(*STREAMS[name], target=target)
    assert set(global_accesses(launch.ptx)) == {("ld", 128), ("st", 128)}
    assert launch.binary.spilled_bytes == 0


def test_only_the_last_block_of_a_ragged_tensor_loses_its_vectors():
    (launch,) = launches(lambda x: x + 1, shaped(1_000_003))
    assert set(global_accesses(launch.ptx)) == {("ld", 128), ("st", 128), ("ld", 16), ("st", 16)}


def test_a_dynamic_length_keeps_its_vectors():
    g = tx.GraphBuilder()
    x = g.input("x", (g.dim("n", min=300, max=512), 768), torch.float16)
    (launch,) = tx.build(g.build(x * 2)).plan.launches
    assert set(global_accesses(launch.ptx)) == {("ld", 128), ("st", 128)}


def test_a_square_root_is_correctly_rounded():
    (launch,) = launches(lambda x: x.sqrt(), shaped(4096, dtype=F32))
    assert "sqrt.rn.f32" in launch.ptx and "sqrt.approx" not in launch.ptx


def test_a_loop_past_2_31_is_not_compiled_away():
    (launch,) = launches(lambda x: x.cumsum(1), shaped(128, 2**31 + 16, dtype=F32))
    assert ("st", 128) in global_accesses(launch.ptx)


def test_indices_widen_only_when_they_must():
    (large,) = launches(lambda a, b: a + b, shaped(65537, 1, dtype=U8), shaped(1, 32768, dtype=U8))
    (small,) = launches(lambda a, b: a + b, shaped(1024, 1, dtype=U8), shaped(1, 32768, dtype=U8))
    assert "tl.int64" in large.source and "tl.int64" not in small.source


@pytest.mark.core
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, F32])
def test_a_product_is_rounded_before_it_is_added(dtype):
    (launch,) = launches(lambda a, b, c: a * b + c, *[shaped(4096, dtype=dtype)] * 3)
    assert not re.search(r"fma\.rn\.f(16|32)", launch.ptx)
    assert not re.search(r"\bmul\.(f16|bf16|f32)", launch.ptx)  # Without `.rn`, ptxas may fuse it.


@pytest.mark.core
@pytest.mark.parametrize(("target", "instruction"), [("sm_80", "mma.sync"), ("sm_90", "wgmma.mma_async")])
@pytest.mark.parametrize("dtype", [torch.float16, F32])
def test_matmuls_run_on_tensor_cores_with_pipelined_loads(target, instruction, dtype):
    operands = shaped(128, 768, dtype=dtype), shaped(2304, 768, dtype=dtype)
    (launch,) = launches(lambda x, w: x.linear(w).relu(), *operands, target=target)
    assert instruction in launch.ptx and "cp.async" in launch.ptx
    assert launch.binary.spilled_bytes == 0


@pytest.mark.core
def test_a_large_matmul_is_persistent_and_has_scratch_for_its_descriptors():
    (launch,) = launches(lambda x, w: x.linear(w), shaped(4096, 768), shaped(2304, 768))
    assert "cp.async.bulk.tensor" in launch.ptx and launch.grid == (132, 1, 1)
    assert launch.scratch.capacity == 132 * launch.binary.scratch_bytes > 0


@pytest.mark.parametrize("turned", [False, True])
def test_the_persistent_matmul_is_right(turned, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    x, w = (torch.randint(-2, 3, shape).half() for shape in [(1300, 520), (520, 1544)])
    stored = w.t().contiguous() if turned else w
    executor = tx.compile(graph_of(lambda x, w: x @ (w.t() if turned else w) + 1, x, stored), device=device)
    assert torch.equal(executor(x, stored).cpu(), (x.float() @ w.float() + 1).half())
    assert device != "cpu" or "descriptor" in executor.plan.launches[0].source


def test_a_gemv_leaves_the_tensor_cores_alone():
    (launch,) = launches(lambda x, w: x.linear(w), shaped(1, 2048), shaped(8192, 2048))
    assert "mma" not in launch.ptx and {
        bits for kind, bits in global_accesses(launch.ptx) if kind == "ld"
    } == {128}


def layer(rows):
    g = tx.GraphBuilder()
    weight, scale = g.constant(torch.randn(256, 256).half()), g.constant(torch.randn(256).half())
    x = g.input("x", (rows, 256), torch.float16).layer_norm((256,), scale).linear(weight, scale)
    return g.build(
        x.view(1, rows, 256).scaled_dot_product_attention(*[x.view(1, rows, 256)] * 2).linear(weight)
    )


@pytest.mark.core
@pytest.mark.parametrize("rows", [1, 64])
def test_only_constants_are_touched_before_the_wait(rows):
    early_loads = 0
    for launch in tx.build(layer(rows)).plan.launches:
        assert launch.code.dependent
        before, wait, _ = launch.source.partition(f"def {launch.name}(")[2].partition("gdc_wait()")
        pairs = zip(launch.code.parameters, launch.arguments)
        touched = {
            buffer.role for name, buffer in pairs if re.search(rf"\b{name.name}\b", before.partition("\n")[2])
        }
        assert wait and touched <= {Role.CONSTANT}
        early = launch.ptx.partition("griddepcontrol.wait")[0]
        assert not re.search(r"st\.global|atom\.|cp\.async", early)
        assert bool(touched) == bool(re.search(r"ld\.global|prefetch\.global", early))
        early_loads += bool(touched)
    assert early_loads >= 2


def test_sm_80_runs_without_dependent_launch():
    plan = tx.build(layer(64), target="sm_80").plan
    assert not any(launch.code.dependent or "griddepcontrol" in launch.ptx for launch in plan.launches)


def test_threads_finish_reading_a_state_before_any_overwrites_it():
    g = tx.GraphBuilder()
    state = g.state("state", torch.randn(1 << 16))
    g.update(state, state * 0 + 1)
    (launch,) = tx.build(g.build(g.where(g.input("keep", (1 << 16,), torch.bool), state, 0))).plan.launches
    assert "tl.debug_barrier()" in launch.source.partition("tl.store")[0]
    assert "bar" in launch.ptx.partition("st.global")[0].rpartition("ld.global")[2]
