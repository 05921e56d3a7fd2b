"""The builder's cells, with their defaults, are torch's."""

import pytest
import torch

import tritonexec as tx
from tritonexec.builder.recurrent import GRUCell, LSTMCell, RNNCell, unroll_layers


@pytest.mark.parametrize(
    "module, cell, options",
    [
        (torch.nn.RNN, RNNCell, {"bias": False}),
        (torch.nn.GRU, GRUCell, {"num_layers": 2, "batch_first": True}),
        (torch.nn.LSTM, LSTMCell, {"num_layers": 2, "bidirectional": True, "proj_size": 3}),
    ],
)
def test_layers_agree_with_torch(device, module, cell, options):
    torch.manual_seed(0)
    layers, x = module(5, 4, **options).requires_grad_(False), torch.randn(2, 2, 5)
    _, state = layers(torch.randn(2, 2, 5))
    outputs, last = layers(x, state)
    state, last = (each if isinstance(each, tuple) else (each,) for each in (state, last))

    g = tx.GraphBuilder()
    weights = [list(map(g.constant, each)) for each in layers.all_weights]
    cells = [cell(*each[:4], projection=each[4]) if layers.proj_size else cell(*each) for each in weights]
    state = list(map(g.constant, state))
    results = unroll_layers(cells, g.input("x", x.shape), state, layers.bidirectional, layers.batch_first)
    got = tx.compile(g.build(*results), device=device)(x.to(device))
    torch.testing.assert_close(got, (outputs, *last), check_device=False)
