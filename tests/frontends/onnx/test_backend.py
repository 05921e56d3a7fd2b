import numpy as np
import pytest

import tritonexec as tx
from tests.frontends.onnx.models import floats, integers, onnx, parse
from tritonexec import onnx_backend

MODEL = "(float[n] a, float[n] b) => (float[n] total, float[n] gap) { total = Add(a, b) gap = Sub(a, b) }"


@pytest.mark.core
def test_inputs_and_outputs_go_by_position_or_name(device):
    a, b = floats(5), floats(6)[:5]
    prepared = onnx_backend.prepare(parse(MODEL), device.upper())
    np.testing.assert_array_equal(prepared.run([a, b])[0], a + b)
    np.testing.assert_array_equal(prepared.run({"b": b, "a": a})["gap"], a - b)


def test_one_node_runs(device):
    node = onnx.helper.make_node("Reshape", ["x", "shape"], ["y"])
    (y,) = onnx_backend.run_node(node, [floats(2, 3), integers(3, -1)], device.upper())
    np.testing.assert_array_equal(y, floats(2, 3).reshape(3, 2))
    with pytest.raises(tx.BindingError, match="shape"):
        onnx_backend.run_node(node, [floats(2, 3)], device.upper())


def test_says_what_it_can_run():
    assert onnx_backend.is_compatible(parse(MODEL))
    assert not onnx_backend.is_compatible(parse("(float[3] x) => (float[n] y) { y = local.Magic(x) }"))
    assert onnx_backend.supports_device("CPU")
    assert not onnx_backend.supports_device("CUDA:99")
    assert not onnx_backend.supports_device("TPU")
