"""Loops inside loops share one limit on the steps that are unrolled."""

import pytest

from tests.frontends.onnx.models import assert_agrees, floats, parse
from tritonexec.frontends.onnx import from_onnx
from tritonexec.ir.primitives.control import Loop


def nest(outer, inner):
    return parse(f"""(float[3] x) => (float[3] y)
        <int64 outer = {{{outer}}}, int64 inner = {{{inner}}}, float decay = {{0.99}}> {{
        y = Loop(outer, "", x) <body = rows (int64 i, bool go, float[3] v) => (bool go, float[3] u) {{
            w = Loop(inner, "", v) <body = columns (int64 j, bool on, float[3] a) => (bool on, float[3] b) {{
                b = Mul(a, decay)
            }}>
            u = Add(w, x)
        }}>
    }}""")


def loops_and_nodes(graph):
    """How many loops the host drives, and how many nodes there are in all."""
    bodies = {node.op.body for node in graph.nodes if isinstance(node.op, Loop)}
    inner = list(map(loops_and_nodes, bodies))
    return len(bodies) + sum(each for each, _ in inner), len(graph.nodes) + sum(each for _, each in inner)


@pytest.mark.parametrize(
    ("outer", "inner", "driven"), [(32, 63, 0), (32, 64, 1), (300, 300, 1), (500, 500, 1), (300, 3000, 2)]
)
def test_a_long_nest_is_staged_from_the_outside(outer, inner, driven):
    loops, nodes = loops_and_nodes(from_onnx(nest(outer, inner)))
    assert loops == driven and nodes < 10_000


def test_a_staged_nest_gives_onnxruntimes_result(device):
    assert_agrees(nest(50, 50), device, [floats(3)])
