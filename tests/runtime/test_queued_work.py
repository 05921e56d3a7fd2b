"""Work that is still queued while the host goes on. These use torch alone, so they run on any GPU."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import tritonexec as tx
from tests import simulated_gpu
from tests.runtime.graphs import counter, graph, increment, same

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("unchecked")]

DELAY_CYCLES = 200_000_000


def two_kernels(g, x):
    return x.cumsum(0).flip(0).cumsum(0)


def test_a_side_stream_with_no_wait(device):
    ex, x = tx.compile(graph(increment, x=[4]), device=device), torch.zeros(4, device=device)
    ex.set_input_zero_copy("x", x)
    ex.run()
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        copy = torch.empty_like(x)
        x.fill_(0)  # The first use of a kernel of torch's loads it, which waits.
        torch.cuda._sleep(DELAY_CYCLES)
        x.fill_(7)
        ex.run()
        ex.get_output(0, copy)
        assert simulated_gpu.is_active() or not side.query()  # Simulated work takes no time.
    side.synchronize()
    assert copy.tolist() == [8] * 4


def test_queued_runs_keep_their_tensors_and_sizes(device):
    ex = tx.compile(graph(two_kernels, x=["n"]), device=device)
    inputs = [torch.randint(0, 3, (200 + n % 100,)).float() for n in range(300)]
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    for n, x in enumerate(inputs):
        with torch.cuda.stream(streams[n % 3]):
            torch.cuda._sleep(DELAY_CYCLES if n == 1 else 0)
            results.append(ex(x))
    ex.synchronize()
    assert all(same(y, two_kernels(None, x)) for x, y in zip(inputs, results))


def test_an_unbound_tensor_is_not_reused_under_a_queued_run(device):
    ex = tx.compile(graph(increment, x=[1024]), device=device)
    ex.set_input_zero_copy("x", torch.full((1024,), 5.0, device=device))
    ex.run()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        ex.run()
    ex.unbind()
    junk = [torch.zeros(1024, device=device) for _ in range(16)]
    assert (ex.get_output(0) == 6).all() and junk


@pytest.mark.parametrize("warm", [False, True])
def test_inside_a_callers_capture(device, warm):
    ex, x = tx.compile(graph(counter, x=[4]), device=device), torch.ones(4, device=device)
    if warm:
        ex(x)
        ex.reset_state()
    outer = torch.cuda.CUDAGraph()
    with torch.cuda.graph(outer):
        y = ex(ex(x)) * 10
    assert not ex.state["total"].any()
    outer.replay()
    assert y.tolist() == [20] * 4


def test_a_first_run_on_a_new_thread(device):
    ex, x, y = tx.compile(graph(increment, x=[4]), device=device), *torch.ones(2, 4, device=device)
    for source, target in ((x, y), (y, x), (y, x)):
        thread = threading.Thread(target=ex, args=(source,), kwargs={"out": target})
        thread.start()
        thread.join()
    assert x.tolist() == [3] * 4


def test_first_runs_while_another_thread_waits_for_the_device(device):
    program, x = tx.compile(graph(two_kernels, x=[4]), device=device).program, torch.ones(4, device=device)
    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(lambda: [tx.Executor(program)(x) for _ in range(100)])
        while wait([results], timeout=0.001).not_done:
            torch.cuda.synchronize()
    assert all(same(y, two_kernels(None, x.cpu())) for y in results.result())


def test_a_pinned_input_is_read_on_the_host(device):
    ex, x = tx.compile(graph(increment, x=[4]), device=device), torch.zeros(4).pin_memory()
    ex.set_input_zero_copy("x", x)
    for n in range(3):
        x.fill_(n)
        ex.run()
        assert ex.get_output(0).tolist() == [n + 1] * 4


def test_cupy_arrays(device):
    cupy = pytest.importorskip("cupy")
    ex, x, y = (
        tx.compile(graph(increment, x=[4]), device=device),
        cupy.arange(4, dtype="f4"),
        cupy.zeros(4, "f4"),
    )
    ex(x[::-1], out=y)
    ex.synchronize()
    assert y.tolist() == [4, 3, 2, 1]


def test_dropping_an_executor_frees_its_memory(device):
    gc.collect()
    before = torch.cuda.memory_allocated()
    ex = tx.compile(
        graph(lambda g, x: two_kernels(g, x * g.constant(torch.randn(4096))), x=[4096]), device=device
    )
    ex.run(x=torch.ones(4096))
    assert torch.cuda.memory_allocated() > before
    del ex
    assert torch.cuda.memory_allocated() == before
