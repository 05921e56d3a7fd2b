"""ONNX's own node tests, through the backend interface: each passes, or is refused as unsupported."""

import functools
import warnings
from pathlib import Path

import numpy as np
import pytest

import tritonexec as tx
from tests.frontends.onnx.models import onnx
from tritonexec import onnx_backend
from tritonexec.frontends.onnx.tensors import DTYPES

SHARDS = 8
SAMPLE_STEP = 37

# The only ops whose tests may be refused, among those whose inputs and outputs have supported types.
SHAPED_BY_DATA = {"NonZero", "Unique", "NonMaxSuppression", "If", "Loop"}
RANDOM = {"Bernoulli", "RandomUniformLike", "Dropout"}
NOT_TENSOR_WORK = {"ImageDecoder", "TfIdfVectorizer"}
IN_PART = {"AveragePool", "DFT", "DequantizePacked"}
REFUSABLE = SHAPED_BY_DATA | RANDOM | NOT_TENSOR_WORK | IN_PART

# Their expected values were corrected in onnx 1.24.
CORRECTED = {
    "test_maxunpool_export_with_output_shape",
    "test_resize_downsample_scales_cubic_align_corners",
    "test_resize_downsample_scales_linear_align_corners",
}


@functools.cache
def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    is_older = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
    return [case for case in cases if not (is_older and case.name in CORRECTED)]


def load(case):
    """A release of onnx either generates its tests or ships them as files."""
    if case.model is not None:
        return case.model, case.data_sets

    def read(folder, pattern):
        return [onnx.load_tensor(path) for path in sorted(folder.glob(pattern))]

    folder = Path(case.model_dir)
    sets = ((read(each, "input_*.pb"), read(each, "output_*.pb")) for each in folder.glob("test_data_set_*"))
    return onnx.load(folder / "model.onnx"), sets


def has_supported_types(model):
    ends = [*model.graph.input, *model.graph.output]
    return all(each.type.tensor_type.elem_type in DTYPES for each in ends)


def may_be_refused(model):
    standard = all(not node.domain and node.op_type not in REFUSABLE for node in model.graph.node)
    return not (standard and has_supported_types(model))


def with_open_sizes(model):
    """Sizes that are equal in the test share a name."""
    opened = onnx.ModelProto.FromString(model.SerializeToString())
    for each in opened.graph.input:
        for dim in each.type.tensor_type.shape.dim:
            if dim.dim_value > 1:
                dim.dim_param = f"size{dim.dim_value}"
    return opened


def assert_close(actual, expected, case):
    expected = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    rtol = case.rtol
    if expected.dtype.name == "bfloat16":  # As ONNX's own runner compares it.
        actual, expected, rtol = actual.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)


def count_passes(cases, device, change=lambda model: model):
    passes, failures = 0, []
    for case in cases:
        model, data_sets = load(case)
        try:
            prepared = onnx_backend.prepare(change(model), device.upper())
            for inputs, expected in data_sets:
                for pair in zip(prepared.run(list(inputs)), expected, strict=True):
                    assert_close(*pair, case)
            passes += 1
        except Exception as error:
            if not (isinstance(error, tx.UnsupportedError) and may_be_refused(model)):
                failures.append(f"{case.name}: {error!r}")
    assert not failures, "\n".join(failures)
    return passes


def test_a_sample_of_node_tests(device):
    cases = all_cases()[::SAMPLE_STEP]
    assert count_passes(cases, device) >= 0.75 * len(cases)


@pytest.mark.long
@pytest.mark.parametrize("shard", range(SHARDS))
def test_all_node_tests(shard, device):
    cases = all_cases()[shard::SHARDS]
    assert count_passes(cases, device) >= max(0.8 * len(cases), 1550 / SHARDS)


@pytest.mark.long
def test_node_tests_with_open_sizes(device):
    cases = [case for case in all_cases() if "expanded" not in case.name][::3]
    assert count_passes(cases, device, with_open_sizes) >= 0.75 * len(cases)
