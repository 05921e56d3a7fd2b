"""A source on a GPU: it gives the CPU's graph, and its own code sees devices as in eager torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import tritonexec as tx
from tests.frontends.torch.checks import assert_same, on
from tests.frontends.torch.test_side_effects import Holding
from tritonexec.frontends.torch import from_torch
from tritonexec.ir.graph import Graph

gpu = pytest.mark.gpu
BATCH = [{0: Dim("batch")}]


def moved(module, device):
    """Without cuDNN, which the simulated GPU lacks, and which would only rearrange the weights."""
    with torch.backends.cudnn.flags(enabled=False):
        return copy.deepcopy(module).to(device)


def listing(graph):
    """What a graph computes, without the names of its nodes."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}
    nodes = [(spelled(x.op), str(x.type), [numbers[each] for each in x.inputs]) for x in graph.nodes]
    updates = [(numbers[each.target], numbers[each.value]) for each in graph.updates]
    return (
        nodes,
        [numbers[each.node] for each in graph.outputs],
        updates,
        graph.calling and graph.calling.guards,
    )


def spelled(op):
    """An op such as a loop holds graphs of its own."""
    fields = (value for name, value in vars(op).items() if not torch.is_tensor(value))
    return type(op), [listing(each) if isinstance(each, Graph) else repr(each) for each in fields]


def assert_same_places(actual, expected):
    assert_same(actual, expected)
    assert [x.device for x in pytree.tree_leaves(actual)] == [x.device for x in pytree.tree_leaves(expected)]


def flattens(self, x):
    self.layer.flatten_parameters()
    return self.layer(x)[0]


MODULES = {
    "lstm": lambda: (Holding(flattens, layer=nn.LSTM(4, 4, batch_first=True)), (3, 4)),
    "gru": lambda: (nn.GRU(4, 4, batch_first=True), (3, 4)),
    "rnn": lambda: (nn.RNN(4, 4, batch_first=True), (3, 4)),
    "gru_cell": lambda: (nn.GRUCell(4, 4), (4,)),
    "lstm_cell": lambda: (nn.LSTMCell(4, 4), (4,)),
    "batch_norm": lambda: (nn.BatchNorm2d(2), (2, 3, 3)),
    "grid_sample": lambda: (Holding(lambda _, x: F.grid_sample(x, x, align_corners=True)), (2, 3, 2)),
    "attention": lambda: (Holding(lambda _, x: F.scaled_dot_product_attention(x, x, x, x > 0)), (2, 8, 8)),
}


@gpu
@pytest.mark.parametrize("name", MODULES)
def test_a_module_on_the_gpu_gives_the_cpus_graph(device, name):
    module, shape = MODULES[name]()
    x, other = torch.randn(2, *shape), torch.randn(3, *shape)
    graph = from_torch(moved(module.eval(), device), (x.to(device),), BATCH)
    assert listing(graph) == listing(from_torch(module, (x,), BATCH))
    with torch.no_grad():
        assert_same(tx.compile(graph, device=device)(other.to(device)), module(other))


@gpu
@pytest.mark.parametrize("name", MODULES)
def test_so_does_a_program_that_was_exported_there(device, name):
    module, shape = MODULES[name]()
    x = torch.randn(2, *shape)
    program = torch.export.export(moved(module.eval(), device), (x.to(device),))
    for each in program, program.run_decompositions():
        with torch.no_grad():
            assert_same(tx.compile(each, device=device)(x.to(device)), module(x))


@gpu
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_so_does_torch_compile(device, name, dynamic):
    torch.compiler.reset()
    module, shape = MODULES[name]()
    compiled = torch.compile(
        moved(module.eval(), device),
        backend="tritonexec",
        fullgraph=True,
        dynamic=dynamic,
        options={"fallback": False},
    )
    x = torch.randn(5, *shape)
    with torch.no_grad():
        assert_same(compiled(x.to(device)), module(x))


@gpu
def test_plain_attributes_may_be_on_the_gpu(device):
    def step(self, x):
        self.total += x.sum(0)
        return torch.gru_cell(x, x, self.weight, self.weight)[:, self.order] + self.total[:2]

    tensors = {"weight": torch.randn(12, 4), "total": torch.zeros(4), "order": torch.tensor([3, 0])}
    eager, x = Holding(step, **tensors), torch.randn(3, 4)
    ex = tx.compile(
        Holding(step, **on(device, tensors)), (x.to(device),), dynamic_shapes=BATCH, device=device
    )
    for _ in range(2):
        assert_same(ex(x.to(device)), eager(x))


def writes_to_a_copy(x, n):
    x.cpu().zero_()
    n.cuda().zero_()
    return x + 1, n + 1


def reaches_a_host_tensor(x, n, table=torch.ones(2)):  # noqa: B008
    return x * x.is_cuda + table.to(x.device)


def under_autocast(x, n):
    with torch.autocast("cuda", torch.float16):
        on_gpu, on_host = x @ x, n @ n
        return on_gpu, on_gpu.exp(), on_host


MOVING = [
    lambda x, n: (x * 2).cpu(),
    lambda x, n: {"both": [x + 1, (x + 1).to("cpu", torch.float64) * n], "host": n * 2},
    lambda x, n: (x + n.to(x.device), x + n.cuda(), n.type_as(x), (x.cpu() + n).cuda(), x.to(n)),
    lambda x, n: (torch.ones(2, device=x.device), torch.ones(2, device="cuda") + x, torch.ones(2)),
    lambda x, n: (torch.tensor([1.0, 2], device="cuda") * x, x * n.sum(), x[n.argmax(1)]),
    lambda x, n: x * (2 if x.is_cuda else 3) + (5 if n.device.type == "cuda" else 7) + x.get_device(),
    lambda x, n: torch.cond(x.sum() > -99, lambda x: x * (2 if x.is_cuda else 3), torch.neg, (x,)),
    writes_to_a_copy,
    reaches_a_host_tensor,
    under_autocast,
]


@gpu
@pytest.mark.parametrize("source", MOVING)
def test_a_source_sees_and_moves_tensors_as_in_eager_torch(device, source):
    x, n = torch.randn(2, 2).to(device), torch.randn(2, 2)
    expected = source(x.clone(), n.clone())
    assert_same_places(tx.compile(source, (x, n), device=device)(x, n), expected)
    torch.compiler.reset()
    assert_same_places(torch.compile(source, backend="tritonexec")(x, n), expected)


@gpu
def test_autocast_hides_no_op_from_the_cpus_path(device):
    def step(self, x):
        with torch.autocast("cuda", torch.float16):
            return self.cell(x)

    module, x = Holding(step, cell=nn.GRUCell(4, 4)), torch.randn(3, 4)
    ex = tx.compile(moved(module, device), (x.to(device),), dynamic_shapes=BATCH, device=device)
    assert_same(ex(x.to(device)), module.cell(x).detach().half(), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("example_device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_a_result_moved_to_the_host_is_there_wherever_the_example_was(device, example_device, tmp_path):
    def source(x):
        y = x * 2
        return y, y.cpu(), y.to("cpu").sum(0) + 1, y.cpu().to(x.device)

    x = torch.randn(2, 2)
    ex = tx.compile(source, (x.to(example_device),), device=device)
    ex.save(tmp_path / "moving.tx")
    assert [each.device for each in ex.program.calling.result.children] == ["", "cpu", "cpu", ""]
    for each in ex, tx.load(tmp_path / "moving.tx", device):
        assert_same_places(each(x.to(device)), source(x.to(device)))


@gpu
def test_an_exported_program_keeps_its_moves(device):
    module, x = Holding(lambda _, x: (x + 1, 3, (x * 2).cpu())), torch.randn(2).to(device)
    first, _, last = tx.compile(torch.export.export(module, (x,)), device=device)(x)
    assert_same_places((first, last), module(x)[::2])


@gpu
@pytest.mark.parametrize(("weights", "example"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "meta")])
def test_an_example_need_not_be_with_the_weights(device, weights, example):
    module, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(3, 3)), torch.randn(1, 2, 3)
    ex = tx.compile(moved(module, weights), (x.to(example),), device=device)
    assert_same_places(ex(x.to(device)), module(x).detach().to(device))


@gpu
def test_a_scaled_product_takes_a_column_major_operand(device):
    def source(a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)

    a, b = (torch.randn(16, 16).to(torch.float8_e4m3fn).to(device) for _ in range(2))
    inputs = a, b.T, torch.tensor(0.5).to(device)
    expected = a.cpu().float() @ b.cpu().float().T / 4
    assert_same(tx.compile(source, inputs, device=device)(*inputs), expected, atol=1e-2, rtol=1e-2)
