import torch

from tritonexec.builder import GraphBuilder
from tritonexec.ir.graph import Constant
from tritonexec.ir.primitives.reference import evaluate


def traced(function, *examples, **shapes):
    """The graph of `function(g, *inputs)`. `x0=("n", 4)` gives the first input another declared shape."""
    g = GraphBuilder()
    inputs = [g.input(f"x{i}", shapes.get(f"x{i}", tuple(x.shape)), x.dtype) for i, x in enumerate(examples)]
    results = function(g, *inputs)
    return g.build(*results) if isinstance(results, tuple | list) else g.build(results)


def nodes_of(graph, kind):
    return [node for node in graph.nodes if isinstance(node.op, kind)]


def steps(graph):
    """The name of each op after the inputs."""
    ops = [node.op for node in graph.nodes[len(graph.inputs) :]]
    return [getattr(op, "function", type(op).__name__) for op in ops]


def weights(graph):
    ops = {node.op for node in nodes_of(graph, Constant)}
    assert len({op.name for op in ops}) == len(ops)
    assert all(op.tensor.is_contiguous() for op in ops)
    return {op.name: op.tensor for op in ops}


def weight_bytes(graph):
    return sum(tensor.untyped_storage().nbytes() for tensor in weights(graph).values())


def assert_identical(before, after, *inputs):
    """Equal values, with NaN in the same places and the same sign on every zero."""
    for want, got in zip(evaluate(before, inputs), evaluate(after, inputs), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit() & (got == 0), want.signbit() & (want == 0))


def assert_close(before, after, *inputs):
    torch.testing.assert_close(evaluate(after, inputs), evaluate(before, inputs), equal_nan=True)


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()
