"""Compiling changes nothing for other threads."""

import copy
import math
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import tritonexec as tx
from tests.frontends.torch.checks import assert_same


def during_a_trace(work, model, device, then=lambda x: x):
    """What `work` returns in another thread, while this one is in the middle of tracing `model`."""

    def source(x):
        pool.submit(id, 0).result()
        return then(model(x))

    with ThreadPoolExecutor(1) as pool:
        submit, futures = pool.submit, []
        pool.submit = lambda *_: futures.append(submit(work)) or futures[-1]
        tx.compile(source, (torch.ones(2, 3),), device=device)
    return futures[0].result()


def test_eager_code_runs_as_ever(device):
    model, lstm, x = (
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval(),
        nn.LSTM(3, 2),
        torch.randn(4, 3),
    )
    compiled = torch.compile(lambda x: x + 1, backend="eager")

    def work():
        count = torch.zeros(1)
        count.data = count + 1
        flags = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled, torch.compiler.is_compiling()
        packed = lstm(pack_sequence([x, x[:2]]))[0].data
        return packed, model(x), compiled(x), count, flags, math.pow(2, 3), max(x[0, 0], x[0, 1]).grad_fn

    expected = work()
    assert_same(during_a_trace(work, model, device), expected)


def test_the_traced_module_can_be_saved_and_copied(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()

    def work():
        modules = model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        return [[*each.state_dict().values(), *each.parameters(), *each.buffers()] for each in modules]

    expected, found = work(), during_a_trace(work, model, device)
    assert [[*map(type, each)] for each in found] == [[*map(type, each)] for each in expected]
    torch.testing.assert_close(found, expected)


def test_a_failure_is_quiet_and_swallows_nothing(device, capsys):
    with pytest.raises(tx.UnsupportedError, match="branch"):
        during_a_trace(
            lambda: print("hello", file=sys.stderr), nn.ReLU(), device, lambda x: x if x.sum() else -x
        )
    errors = capsys.readouterr().err
    assert "hello" in errors and "def forward" not in errors


@pytest.mark.filterwarnings("ignore:the source changes")
def test_what_another_thread_writes_is_not_undone(device):
    served = []

    def source(x):
        thread = threading.Thread(target=served.append, args=["request"])
        thread.start()
        thread.join()
        return x + 1

    tx.compile(source, (torch.ones(2),), device=device)
    assert served == ["request"]


def test_threads_compile_at_once(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.Hardswish(), nn.LayerNorm(3))
    patched = nn.Module.__call__, nn.Module.__getattr__, torch.SymBool.__bool__, max, math.pow
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(tx.compile, model, (torch.ones(2, 3),), device=device) for _ in range(4)]:
            assert_same(future.result()(torch.ones(2, 3)), model(torch.ones(2, 3)))
    assert patched == (nn.Module.__call__, nn.Module.__getattr__, torch.SymBool.__bool__, max, math.pow)
    assert "data" not in vars(torch.Tensor) and not torch.compiler.is_compiling()
