"""Files that onnxruntime's own tools quantise, against onnxruntime."""

import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.frontends.onnx.models import assert_agrees, floats, integers, judge, onnx, parse
from tests.quantisation.support import integer_products, stored_bytes

tools = pytest.importorskip("onnxruntime.quantization")
pytestmark = pytest.mark.core


def with_weights(text, **weights):
    model = parse(text, 21)
    model.ir_version = 10
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def linear(rows=20, depth=256):
    return with_weights(
        f"(float[{rows},{depth}] x) => (float[{rows},48] y) {{ y = MatMul(x, w) }}", w=floats(depth, 48)
    )


def convolution():
    text = "(float[2,16,7,7] x) => (float[2,24,7,7] y) { y = Conv<pads=[1,1,1,1]>(x, w, b) }"
    return with_weights(text, w=floats(24, 16, 3, 3), b=floats(24))


class Calibration(tools.CalibrationDataReader):
    def __init__(self, x):
        self.remaining = iter([{"x": x}])

    def get_next(self):
        return next(self.remaining, None)


@pytest.mark.parametrize(("model", "shape"), [(linear, (20, 256)), (convolution, (2, 16, 7, 7))])
@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_products_of_bytes(model, shape, form, device, tmp_path):
    x, source, path = floats(*shape), tmp_path / "float.onnx", tmp_path / "model.onnx"
    onnx.save(model(), source)
    unsigned = tools.QuantType.QUInt8  # On some CPUs, onnxruntime's products of mixed signs saturate.
    if form == "dynamic":
        tools.quantize_dynamic(source, path, weight_type=unsigned)
    else:
        # Weights with a scale for each channel come out signed all the same, so they get 7 bits.
        options = {
            "per_channel": True,
            "reduce_range": True,
            "activation_type": unsigned,
            "weight_type": unsigned,
        }
        tools.quantize_static(source, path, Calibration(x), tools.QuantFormat[form], **options)
    (expected,), actual = judge(path)(x), tx.compile(path, device=device)(x).cpu().numpy()
    differs = ~np.isclose(actual, expected, 1e-5, 1e-4)
    # A sum that is rounded in float32 may fall on the other side of a tie.
    assert differs.mean() < 0.002 and np.abs(actual - expected).max() <= np.ptp(expected) / 250
    assert integer_products(path) == [True]


def in_blocks(model, **options):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantiser = module.MatMulNBitsQuantizer(model, **options)
    quantiser.process()
    return quantiser.model.model


@pytest.mark.parametrize(("rows", "depth"), [(1, 256), (6, 200), (20, 256)])
@pytest.mark.parametrize(
    "options",
    [
        {"is_symmetric": True},
        {"is_symmetric": False},
        {"bits": 8},
        {"quant_format": tools.QuantFormat.QDQ},
        {"quant_format": tools.QuantFormat.QDQ, "is_symmetric": True},
    ],
    ids=str,
)
def test_weights_in_blocks(rows, depth, options, device):
    model = in_blocks(linear(rows, depth), block_size=32, **options)
    plan = assert_agrees(model, device, [floats(rows, depth)], tolerance=1e-4).plan
    assert stored_bytes(plan) <= 48 * depth * (options.get("bits", 4) / 8 + 0.65) and plan.arena_bytes == 0


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_table_in_blocks(is_symmetric, device):
    table = with_weights("(int64[3] x) => (float[3,64] y) { y = Gather(w, x) }", w=floats(300, 64))
    model = in_blocks(table, block_size=32, is_symmetric=is_symmetric, op_types_to_quantize=("Gather",))
    assert [each.op_type for each in model.graph.node] == ["GatherBlockQuantized"]
    assert stored_bytes(assert_agrees(model, device, [integers(7, -1, 0)]).plan) <= 300 * 64 * 0.66


@pytest.mark.parametrize("bits", [4, 8])
def test_a_table_of_bytes(bits, device):
    call = f"com.microsoft.GatherBlockQuantized<bits={bits}, block_size=32>(w, x, s)"
    text = f"(int64[2] x) => (float[2,64] y) {{ y = {call} }}"
    codes = torch.randint(256, (9, 8 * bits), dtype=torch.uint8).numpy()
    model = with_weights(text, w=codes, s=floats(9, 2))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert_agrees(model, device, [integers(8, 2)])
