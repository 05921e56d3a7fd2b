import copy
import pickle

import numpy
import pytest
import torch

import tritonexec as tx
from tritonexec.ir.primitives import Remap
from tritonexec.ir.primitives.reference import evaluate, walk
from tritonexec.ir.printer import node_names


@pytest.fixture
def g():
    return tx.GraphBuilder()


def test_outputs_devices_and_dead_code(g):
    a, b, c = (g.input(name, (4,), torch.float32) for name in "ABC")
    total = a + b
    total.exp()
    with g.on("second"):
        difference = (total - c).reshape(2, 2)
    graph = g.build(c, total=total, difference=difference)
    assert [output.name for output in graph.outputs] == ["output_0", "total", "difference"]
    assert [node.device for node in graph.nodes] == [None] * 4 + ["second"] * 2


def test_tensors_arrays_and_numpy_numbers_are_operands(g):
    x = g.input("x", (2,))
    result = g.cat([numpy.float32([1, 2]) + x * numpy.float32(2), torch.tensor([7.0]), torch.ones(2) - x])
    assert evaluate(g.build(result), [torch.tensor([1.0, 3.0])])[0].tolist() == [3, 8, 7, 0, -2]


def test_an_unnamed_constant_is_named_after_its_contents():
    def name(tensor):
        return tx.GraphBuilder().constant(tensor).node.op.name

    assert name(torch.ones(2)) == name(torch.ones(2))
    assert (
        len({name(each) for each in (torch.ones(2), torch.zeros(2), torch.ones(1, 2), torch.ones(2).int())})
        == 4
    )


def test_a_named_value_is_the_result_of_its_whole_op(g):
    x = g.input("x", (3,))
    hidden = x.gelu().named("hidden")
    graph = g.build(hidden + hidden + x.named("same"))
    names, sample = node_names(graph), torch.randn(3)
    values = {names[node]: value for node, value in walk(graph, [sample])}
    assert len(values) == len(graph.nodes) and not any(name.startswith("gelu") for name in values)
    torch.testing.assert_close(values["hidden"], torch.nn.functional.gelu(sample))
    assert torch.equal(values["same"], sample)


def test_state_is_read_before_it_is_updated(g):
    count = g.state("count", torch.tensor(4))
    g.update(count, count + 1)
    assert [each.item() for each in evaluate(g.build(count), [])] == [4, 5]


def test_a_write_to_state_touches_its_slice_alone(g, device):
    start, x = torch.randn(2, 64, 8), torch.randn(2, 3, 8)
    cache, new = g.state("cache", start), g.input("x", x.shape)
    g.update(cache, cache.slice_scatter(new, 1, 5, 11, 2).select_scatter(new[:, 0], 1, -1))
    executor = tx.compile(g.build(), device=device)
    executor(x.to(device))
    expected = start.slice_scatter(x, 1, 5, 11, 2).select_scatter(x[:, 0], 1, -1)
    assert torch.equal(executor.state["cache"].cpu(), expected)
    assert sum(launch.bytes_moved for launch in executor.plan.launches) < start.nbytes


def test_a_position_may_be_a_size_of_either_sign(g):
    x = g.input("x", ("n",))
    (n,) = x.shape
    graph = g.build(x[n - 4 :], x[: 3 - n], x.narrow(0, n - n // 2, n // 2))
    for n in range(1, 8):
        x = torch.randn(n)
        torch.testing.assert_close(evaluate(graph, [x]), [x[n - 4 :], x[: 3 - n], x[n - n // 2 :]])


def test_a_slice_can_step_backwards(g):
    x, sample = g.input("x", ("n",)), numpy.arange(7, dtype=numpy.float32)
    keys = [
        slice(start, end, step)
        for start in (None, -9, -2, 3, 9)
        for end in (None, -9, 1)
        for step in (-1, -3)
    ]
    for key, result in zip(keys, evaluate(g.build(*(x[key] for key in keys)), [torch.from_numpy(sample)])):
        assert result.tolist() == sample[key].tolist(), key


def test_wrapping_views_are_one_remap(g):
    x = g.input("x", (2, 4, 6))
    for view in (x.roll((1, 2), (1, 2)), x.repeat(2, 1, 3), x.pad((1, 2, 2, 1), "reflect"), x.diagonal()):
        assert isinstance(view.node.op, Remap) and view.node.inputs == (x.node,)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x + x.t()", r"node 'add' \(add\): cannot broadcast \[2, 3\] with \[3, 2\]"),
        ("x.reshape(4, 2)", r"node 'reshape' \(reshape\): cannot reshape \[2, 3\] to \[4, 2\]"),
        ("x.reshape(4, -1)", "6 elements do not fill"),
        ("x.reshape(-1, -1)", "could be any size"),
        ("x.reshape(-2, -3)", "is not a shape"),
        ("x.reshape(2.0, 3)", "2.0 is not an integer"),
        ("x.permute(0, 0)", "names an axis twice"),
        ("x.permute(0)", "does not permute"),
        ("x.transpose(0, 2)", "2 is not an axis of a tensor of rank 2"),
        ("x.expand(2, 4)", "cannot expand"),
        ("x.expand(-1, 2, 3)", "is not a shape"),
        ("x[2]", "2 is out of range for a size of 2"),
        ("x[0, 0, 0]", "too many indices"),
        ("x[::0]", "other than 0"),
        ("x.narrow(1, 2, 2)", "do not fit in a size of 3"),
        ("x.split([1, 1], 1)", "do not add up to 3"),
        ("g.cat([x, x.t()])", "cannot join"),
        ("g.cat([])", "at least one operand"),
        ("g.stack([x, x[0]])", "cannot stack"),
        ("x.pad((3, 0), 'reflect')", "cannot reflect 3"),
        ("x.pad((1, 1), 'mirror')", "no padding mode 'mirror'"),
        ("x.pixel_shuffle(2)", "cannot shuffle"),
        ("g.arange(3, 0)", "do not lead from 3 to 0"),
        ("x & x", "bitwise_and is not defined on float32"),
        ("(x > 0) - (x > 1)", "sub is not defined on bool"),
        ("x.int() ** -1", "no negative powers"),
        ("x.byte().clamp(max=300)", "uint8 cannot hold 300"),
        ("g.where(x, 1, 0)", "must be boolean"),
        ("x + 'one'", "got str"),
        ("x + 2**70", "too large"),
        ("x.to('half')", "not a torch dtype"),
        ("x.to(torch.complex64)", "complex64 is not supported"),
        ("x.view(torch.float64)", "must be a multiple of 2"),
        ("x.repeat_interleave(x)", "a count for each slice"),
        ("1 if x > 0 else 0", "no truth value"),
        ("x + tx.GraphBuilder().input('y', ())", "another builder"),
        ("g.input('x', ())", "two inputs named 'x'"),
        ("g.input('y', (-1,))", r"node 'y' \(input\).*not a shape"),
        ("g.input('y', [1] * 33)", "limit of 32"),
        ("g.input('y', ('n',)).unbind()", "would change between calls"),
        ("g.dim('n', max=4), g.dim('n', max=5)", "other bounds"),
        ("g.constant([1], 'w'), g.state('w', [1])", "two constants or states named 'w'"),
        ("g.update(x + 1, x)", "only a state or an input"),
        ("g.update(x, x.t())", "cannot be updated with"),
        ("(x + 1).named('x')", "already a value named 'x'"),
        ("g.build()", "needs an output"),
        ("g.build(y=3)", "got int"),
    ],
)
def test_mistakes_are_explained_and_leave_the_builder_usable(g, expression, message):
    x = g.input("x", (2, 3))
    with pytest.raises(tx.Error, match=message):
        eval(expression, {"g": g, "x": x, "torch": torch, "tx": tx})
    assert x.tanh().node.origin.op == "tanh"


def test_a_long_chain_needs_no_recursion(g):
    x = g.input("x", (1,))
    for _ in range(5000):
        x = x + 1
    assert evaluate(g.build(x), [torch.zeros(1)])[0].item() == 5000


def test_a_deep_graph_pickles_and_copies():
    g = tx.GraphBuilder()
    x = g.input("x", (2,))
    for _ in range(1000):
        x = x + 1
    graph = g.build(x)
    for twin in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert evaluate(twin, [torch.zeros(2)])[0].tolist() == [1000, 1000]


@pytest.mark.parametrize("path", [None, 3, "a\0b"])
def test_saving_needs_a_path(path):
    g = tx.GraphBuilder()
    with pytest.raises(tx.Error, match="path"):
        g.build(g.input("x", (2,))).save(path)
