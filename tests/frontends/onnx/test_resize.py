"""Resize and Upsample read the elements that onnxruntime reads."""

import random

import numpy as np
import pytest
import torch

from tests.frontends.onnx.models import assert_agrees, judge, parse
from tritonexec.frontends.onnx import from_onnx
from tritonexec.ir.primitives.reference import evaluate

SCALES = [0.2, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.01, 1.1, 1.2, 4 / 3, 1.4, 1.5, 2, 2.2, 2.4, 3]
TRANSFORMATIONS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
ONLY_IN_OPSET = {11: ["tf_half_pixel_for_nn"], 19: ["half_pixel_symmetric"]}


def ramp(height, width):
    return (np.arange(height)[:, None] * 100 + np.arange(width)).astype(np.float32)[None, None]


def resize_model(shape, opset, target, roi=(0, 0, 1, 1), **attributes):
    """`target` is two scales, as floats, or two sizes."""
    listed = ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in attributes.items())
    kind = "float" if isinstance(target[0], float) else "int64"
    constants = f"""float[8] roi = {{0, 0, {roi[0]}, {roi[1]}, 1, 1, {roi[2]}, {roi[3]}}},
        float[0] none = {{}}, {kind}[4] to = {{1, 1, {target[0]}, {target[1]}}}"""
    inputs = "x, to" if opset < 11 else "x, roi, to" if kind == "float" else "x, roi, none, to"
    node = f"y = {'Upsample' if opset < 10 else 'Resize'}<{listed}>({inputs})"
    return parse(f"(float[1, 1, {shape[0]}, {shape[1]}] x) => (float[] y) <{constants}> {{ {node} }}", opset)


def random_case(rng):
    opset, shape = rng.choice([9, 10, 11, 13, 19, 19]), (rng.choice([5, 7, 10]), rng.randint(5, 60))
    mode = rng.choice(["nearest"] * 4 + ["linear"] + ["cubic"] * (opset > 10))
    target = [float(rng.choice([each for each in SCALES if each >= 1 or opset > 9])) for _ in shape]
    if opset < 11:
        return resize_model(shape, opset, target, mode=mode), ramp(*shape)
    attributes = {
        "coordinate_transformation_mode": rng.choice(TRANSFORMATIONS + ONLY_IN_OPSET.get(opset, [])),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    }
    if opset > 17 and mode != "nearest":
        attributes["antialias"] = rng.randrange(2)
    if rng.random() < 0.5:
        target = [rng.randint(1, 12), rng.randint(1, 60)]
    roi = rng.choice([(0, 0, 1, 1), (0.2, 0.1, 0.7, 0.9), (0, -0.2, 1, 1.2)])
    return resize_model(shape, opset, target, roi, mode=mode, **attributes), ramp(*shape)


@pytest.mark.parametrize("count", [100, pytest.param(2000, marks=pytest.mark.long)])
def test_random_cases(count):
    pytest.importorskip("onnxruntime", "1.32")  # Ties are a matter of its release.
    for seed in range(count):
        model, x = random_case(random.Random(seed))
        (actual,) = evaluate(from_onnx(model), [torch.from_numpy(x)])
        np.testing.assert_allclose(actual, judge(model)(x)[0], atol=0.02, err_msg=f"seed {seed}")


@pytest.mark.parametrize("scale", [0.2, 0.6, 1.1, 1.25])
@pytest.mark.parametrize("width", [20, "w"])
def test_kernels_round_as_float32_does(scale, width, device):
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    model = resize_model((1, width), 18, (1.0, scale), **attributes)
    widths = [20] if width == 20 else [20, 3 if scale > 1 else 35]  # At 3, the size does not change.
    assert_agrees(model, device, *([ramp(1, each)] for each in widths), tolerance=0)
