"""Small models written in ONNX's text format, and onnxruntime as the judge of their results."""

import numpy as np
import pytest

import tritonexec as tx

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnx_ir")


def parse(graph, opset=18, functions=""):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    return onnx.parser.parse_model(f"{header} model {graph} {functions}")


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def integers(*values):
    return np.array(values, dtype=np.int64)


def judge(source):
    """A function from input arrays, in order, to onnxruntime's outputs."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda *arrays: session.run(None, dict(zip([each.name for each in session.get_inputs()], arrays)))


def outputs(ex, *arrays):
    results = ex(*arrays)
    return [each.cpu().numpy() for each in (results if isinstance(results, tuple) else [results])]


def assert_agrees(source, device, *calls, tolerance=1e-5):
    """One executor gives what onnxruntime does for each of the calls."""
    ex, expect = tx.compile(source, device=device), judge(source)
    for arrays in calls:
        for actual, expected in zip(outputs(ex, *arrays), expect(*arrays), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
    return ex
