"""Narrow diffusion transformers with random weights, and their arguments at any resolution.

Each joins 77 text tokens to the image's, so the length that it attends over is a sum.
"""

import pytest
import torch
from torch.export import Dim

TEXT_TOKENS = 77
_WIDTHS = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 24}


def _conditions():
    return {
        "encoder_hidden_states": torch.randn(1, TEXT_TOKENS, 24),
        "pooled_projections": torch.randn(1, 16),
        "timestep": torch.rand(1),
    }


def flux():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        pooled_projection_dim=16,
        axes_dims_rope=(4, 6, 6),
        **_WIDTHS,
    ).eval()


def flux_inputs(height, width):
    """For an image of so many patches."""
    positions = torch.cartesian_prod(torch.arange(1), torch.arange(height), torch.arange(width))
    return _conditions() | {
        "hidden_states": torch.randn(1, height * width, 4),
        "img_ids": positions.float(),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3),
    }


def flux_dynamic_shapes():
    fixed = dict.fromkeys(flux_inputs(1, 1))
    return fixed | {"hidden_states": {1: Dim.DYNAMIC}, "img_ids": {0: Dim.DYNAMIC}}


def sd3():
    diffusers = pytest.importorskip("diffusers")
    return diffusers.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        caption_projection_dim=32,
        pooled_projection_dim=16,
        pos_embed_max_size=32,
        **_WIDTHS,
    ).eval()


def sd3_inputs(height, width):
    """For an image of so many patches."""
    return _conditions() | {"hidden_states": torch.randn(1, 4, 2 * height, 2 * width)}


def sd3_dynamic_shapes():
    return dict.fromkeys(sd3_inputs(1, 1)) | {"hidden_states": {2: Dim.DYNAMIC, 3: Dim.DYNAMIC}}
