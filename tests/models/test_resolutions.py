"""One executor serves a vision model at any resolution, with a GPU's tiles."""

import pytest
import torch
from torch.export import Dim

import tritonexec as tx
from tests.models import diffusion, zoo
from tests.models.accuracy import assert_accurate


def vit():
    return zoo.build("vit")[0]


def vit_inputs(height, width):
    return {"pixel_values": torch.randn(1, 3, 4 * height, 4 * width), "interpolate_pos_encoding": True}


def vit_dynamic_shapes():
    return {"pixel_values": {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}, "interpolate_pos_encoding": None}


MODELS = {
    "flux": (diffusion.flux, diffusion.flux_inputs, diffusion.flux_dynamic_shapes),
    "sd3": (diffusion.sd3, diffusion.sd3_inputs, diffusion.sd3_dynamic_shapes),
    "vit": (vit, vit_inputs, vit_dynamic_shapes),
}
# In patches. From 257 keys, attention walks the whole blocks in a loop of their own. The ViT's own is 4 x 4.
RESOLUTIONS = [(6, 10), (17, 16), (4, 4), (7, 7), (1, 1), (1, 5)]


@pytest.mark.parametrize(
    "name", ["vit", *(pytest.param(each, marks=pytest.mark.long) for each in ("flux", "sd3"))]
)
def test_any_resolution(name, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")
    build, make_inputs, dynamic_shapes = MODELS[name]
    module = build()
    ex = tx.compile(module, make_inputs(3, 5), dynamic_shapes=dynamic_shapes(), device=device)
    for resolution in RESOLUTIONS:
        inputs = make_inputs(*resolution)
        assert_accurate(ex(**inputs), module, **inputs)
