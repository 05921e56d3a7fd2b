import pytest
import torch

import tritonexec as tx
from tests.program.devices.graphs import VIRTUAL, add_sub, scattered
from tritonexec.compiler.passes.placement import place
from tritonexec.compiler.transfers import OnHost, Transfer
from tritonexec.ir.graph import Constant, Input, State, Stored
from tritonexec.ir.primitives import Opaque
from tritonexec.ir.primitives.reference import evaluate
from tritonexec.options import Options


def placed(graph, device="cpu", **devices):
    return place(graph, Options(device, devices))


def nodes_of(graph, kind):
    return [node for node in graph.nodes if isinstance(node.op, kind)]


def test_inputs_lie_where_they_are_read():
    graph = placed(add_sub(), first="cpu:1", second="cpu:2")
    assert [node.device for node in graph.inputs] == ["cpu:1", "cpu:1", "cpu:2"]
    assert [output.node.device for output in graph.outputs] == ["cpu:1", "cpu:2"]
    assert len(nodes_of(graph, Transfer)) == 1


def test_virtual_devices_on_one_real_device_have_no_border():
    graph = placed(add_sub(), first="cpu:1", second="cpu:1")
    assert {node.device for node in graph.nodes} == {"cpu:1"}
    assert not nodes_of(graph, Opaque)


def test_a_value_is_copied_once_to_each_device_and_before_it_is_broadcast():
    g = tx.GraphBuilder()
    row, matrix = g.input("row", (8,)).exp(), g.input("matrix", (64, 8))
    with g.on("a"):
        first = (matrix + row) * row - row.reshape(1, 8)
    with g.on("b"):
        second = row * row
    transfers = nodes_of(placed(g.build(first, second), a="cpu:1", b="cpu:2"), Transfer)
    assert [(node.device, node.type.shape) for node in transfers] == [("cpu:1", (8,)), ("cpu:2", (8,))]


def test_a_slice_is_taken_before_it_is_copied():
    g = tx.GraphBuilder()
    part = g.input("x", (100,)).exp()[:3]
    with g.on("a"):
        result = part + 1
    (transfer,) = nodes_of(placed(g.build(result), a="cpu:1"), Transfer)
    assert transfer.type.shape == (3,)


def test_a_weight_is_put_on_each_device_that_reads_it():
    g = tx.GraphBuilder()
    with g.on("a"):
        w = g.constant(torch.randn(4, 4), "w").T
        first = g.input("x", (4, 4)) * w
    with g.on("b"):
        second = g.input("y", (4, 4)) + w
    graph = placed(g.build(first, second), a="cpu:1", b="cpu:2")
    assert sorted(node.device for node in nodes_of(graph, Constant)) == ["cpu:1", "cpu:2"]
    assert not nodes_of(graph, Transfer)


def test_a_state_lies_where_it_is_written_unless_it_names_a_device():
    g = tx.GraphBuilder()
    free = g.state("free", torch.zeros(4))
    with g.on("a"):
        pinned = g.state("pinned", torch.zeros(4))
    with g.on("b"):
        g.update(free, free + 1)
        g.update(pinned, pinned + 1)
    graph = placed(g.build(free * 2), a="cpu:1", b="cpu:2")
    assert {node.op.name: node.device for node in nodes_of(graph, State)} == {
        "free": "cpu:2",
        "pinned": "cpu:1",
    }
    assert all(update.value.device == update.target.device for update in graph.updates)


def test_the_host_has_one_step_for_each_stay_between_gpu_steps():
    g = tx.GraphBuilder()
    with g.on("host"):
        early = (g.input("x", (4,)) + 1).relu()
    middle = early.exp()
    with g.on("host"):
        late, also = (middle * early).tanh() + 2, middle - 1
    graph = placed(g.build(late, also), "cuda:0", host="cpu")
    assert len({node.op.function for node in nodes_of(graph, OnHost)}) == 2
    assert len(nodes_of(graph, OnHost)) == 3


@pytest.mark.parametrize(
    "real", [("cpu:1", "cpu:2", "cpu"), ("cuda:0", "cpu", "cuda:1"), ("cpu:1", "cuda:0", "cpu")]
)
def test_placement_keeps_the_meaning_and_lets_only_copies_cross_borders(real):
    for seed in range(40):
        source, eager = scattered(seed)
        graph = place(source, Options(real[seed % 3], dict(zip(VIRTUAL, real))))
        x, y = torch.randn(2, 3, 4)
        torch.testing.assert_close(evaluate(graph, [x, y]), eager(x, y, torch.zeros(4)))

        is_mixed = len({node.device[:3] for node in graph.nodes}) == 2
        for node in graph.nodes:
            assert all((each.device != node.device) == isinstance(node.op, Transfer) for each in node.inputs)
            if is_mixed and node.device.startswith("cpu"):
                assert isinstance(node.op, Input | Stored | Opaque)
        assert is_mixed or not nodes_of(graph, OnHost)
        copies = [(node.inputs[0], node.device) for node in nodes_of(graph, Transfer)]
        assert len(copies) == len(set(copies))


def test_a_deep_graph_is_placed_without_recursion():
    g = tx.GraphBuilder()
    x = g.input("x", (2,))
    for step in range(3000):
        with g.on("host" if step < 1500 else None):
            x = x.neg()
    graph = placed(g.build(x), "cuda:0", host="cpu")
    assert len(nodes_of(graph, OnHost)) == len(nodes_of(graph, Transfer)) == 1
