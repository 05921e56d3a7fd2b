"""ONNX's own node tests, through the backend interface: each passes, but for those in refusals.txt."""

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

RELEASE = tuple(map(int, onnx.__version__.split(".")[:2]))

# The tests of onnx 1.24 that must raise `UnsupportedError`.
REFUSALS = frozenset(Path(__file__).with_name("refusals.txt").read_text().split())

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
    cases = [case for case in cases if "bernoulli" not in case.name]  # They expect NumPy's random numbers.
    return [case for case in cases if not (RELEASE < (1, 24) and case.name in CORRECTED)]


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
    if "int4" in expected.dtype.name:  # A graph gives these as bytes.
        expected = expected.astype(expected.dtype.name.replace("4", "8"))
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    rtol = case.rtol
    if expected.dtype.name == "bfloat16":  # As ONNX's own runner compares it.
        actual, expected, rtol = actual.astype(np.float32), expected.astype(np.float32), max(rtol, 2**-6)
    if "float8" in expected.dtype.name:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)


def is_refused(case, device, change):
    model, data_sets = load(case)
    try:
        prepared = onnx_backend.prepare(change(model), device.upper())
        for inputs, expected in data_sets:
            for pair in zip(prepared.run(list(inputs)), expected, strict=True):
                assert_close(*pair, case)
    except tx.UnsupportedError:
        # Another release of onnx has other tests of the element types that are not supported.
        if case.name in REFUSALS or (RELEASE != (1, 24) and not has_supported_types(model)):
            return True
        raise
    return False


def check_cases(cases, device, change=lambda model: model):
    failures = []
    for case in cases:
        try:
            if not is_refused(case, device, change) and case.name in REFUSALS and RELEASE == (1, 24):
                failures.append(f"{case.name} passes: take it out of refusals.txt")
        except Exception as error:
            failures.append(f"{case.name}: {error!r}")
    assert cases and not failures, "\n".join(failures)


@pytest.mark.skipif(RELEASE != (1, 24), reason="the list is of onnx 1.24")
def test_every_listed_refusal_is_a_test():
    assert {case.name for case in all_cases()} >= REFUSALS


def test_a_sample_of_node_tests(device):
    check_cases(all_cases()[::SAMPLE_STEP], device)


@pytest.mark.long
@pytest.mark.parametrize("shard", range(SHARDS))
def test_all_node_tests(shard, device):
    check_cases(all_cases()[shard::SHARDS], device)


@pytest.mark.long
def test_node_tests_with_open_sizes(device):
    check_cases([case for case in all_cases() if "expanded" not in case.name][::3], device, with_open_sizes)
