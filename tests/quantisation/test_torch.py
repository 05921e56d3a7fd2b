"""torchao's models and torch's quantised ops, against eager torch."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed  # It defines the `quantized_decomposed` ops.
from torch import nn

import tritonexec as tx
from tests.quantisation.support import assert_near, integer_products, stored_bytes

decomposed, E4M3 = torch.ops.quantized_decomposed, torch.float8_e4m3fn
CONFIGS = {
    "int8": lambda ao: ao.Int8WeightOnlyConfig(),
    "int8 products": lambda ao: ao.Int8DynamicActivationInt8WeightConfig(),
    "int4": lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int3, asymmetric": lambda ao: ao.IntxWeightOnlyConfig(
        torch.int3, ao.PerGroup(64), ao.MappingType.ASYMMETRIC
    ),
    "int8 by int4": lambda ao: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "float8": lambda ao: ao.Float8WeightOnlyConfig(),
}


def quantised(config, dtype=torch.float32):
    ao = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64)).to(dtype)
    ao.quantize_(model, CONFIGS[config](ao))
    return model


@pytest.mark.core
@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, torch.float32), (8, torch.bfloat16), (24, torch.float32)], ids=str
)
def test_torchao(config, rows, dtype, device):
    model, x = quantised(config, dtype), torch.randn(rows, 128).to(dtype)
    ex = tx.compile(model, (x,), device=device)
    assert_near(ex(x.to(device)), model(x), 1e-4 if dtype == torch.float32 else 1.6e-2)
    assert stored_bytes(ex.plan) <= 256 * 192 * (0.66 if "int4" in config or "int3" in config else 1.12)
    assert ex.plan.arena_bytes <= rows * 2048 + 2048


@pytest.mark.gpu
@pytest.mark.parametrize("config", CONFIGS)
def test_a_torchao_model_on_the_gpu(config, device):
    model, x = quantised(config), torch.randn(24, 128)
    expected = model(x)
    assert_near(tx.compile(model.to(device), (x.to(device),))(x.to(device)), expected, 1e-4)


def test_torchao_multiplies_bytes_on_tensor_cores():
    assert integer_products(quantised("int8 products"), torch.randn(32, 128)) == [True, True]


def test_an_exported_torchao_model(device):
    model, x = quantised("int4"), torch.randn(4, 128)
    assert_near(tx.compile(torch.export.export(model, (x,)), device=device)(x.to(device)), model(x), 1e-5)


@pytest.mark.parametrize("config", CONFIGS)
def test_torchao_through_torch_compile(config, device):
    torch.compiler.reset()
    model = quantised(config).to(device)
    compiled = torch.compile(model, backend="tritonexec", options={"fallback": False})
    with torch.no_grad():
        for x in (torch.randn(rows, 128, device=device) for rows in (20, 24)):
            assert_near(compiled(x), model(x).cpu(), 1e-4)


def test_old_quantised_modules_are_refused(device):
    quantise = getattr(torch.ao.quantization, "quantize_dynamic", None) or pytest.skip("torch has dropped it")
    with pytest.raises(tx.UnsupportedError, match=r"'0' comes from .*quantize_dynamic.*weights=\"int8\""):
        tx.compile(quantise(nn.Sequential(nn.Linear(8, 8))), (torch.randn(2, 8),), device=device)


CODES, SCALES = torch.arange(48 * 64).mul(37).to(torch.int8).view(48, 64), torch.linspace(0.01, 0.05, 48)
ZEROS, INT8 = torch.arange(48) % 7 - 3, (-128, 127, torch.int8)


def there_and_back(name, x, *parameters):
    return getattr(decomposed, f"dequantize_{name}")(
        getattr(decomposed, f"quantize_{name}")(x, *parameters), *parameters
    )


def per_token(x):
    parameters = *decomposed.choose_qparams_per_token_asymmetric(x, torch.int8), *INT8
    return decomposed.dequantize_per_token(
        decomposed.quantize_per_token(x, *parameters), *parameters, torch.float32
    )


def in_groups(x):
    parameters = SCALES[:, None].repeat(1, 2), ZEROS[:, None].repeat(1, 2), -8, 7, torch.int8, 32
    codes = decomposed.quantize_per_channel_group(x, *parameters)
    return decomposed.dequantize_per_channel_group(codes, *parameters, torch.float32)


def scaled_mm(x, scale_a, scale_b):
    b = (CODES / 8).to(E4M3).T
    return torch._scaled_mm(x.to(E4M3), b, scale_a, scale_b, out_dtype=torch.float32)


OPS = {
    "_int_mm": lambda x: torch._int_mm((x * 30).to(torch.int8), CODES.T),
    "_weight_int8pack_mm": lambda x: torch._weight_int8pack_mm(x, CODES, SCALES),
    "_scaled_mm": lambda x: scaled_mm(x, torch.tensor(0.5), torch.tensor(3.0)),
    "fake per tensor": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.02, 100, 0, 255),
    "fake by tensors": lambda x: torch.fake_quantize_per_tensor_affine(
        x, SCALES[1], ZEROS[1].int(), -128, 127
    ),
    "fake per channel": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS.int(), 0, -64, 63),
    "per tensor": lambda x: there_and_back("per_tensor", x, 0.02, 3, *INT8),
    "chosen": lambda x: there_and_back(
        "per_tensor", x, *decomposed.choose_qparams(x, -128, 127, 1e-7, torch.int8), *INT8
    ),
    "symmetric": lambda x: decomposed.choose_qparams_symmetric(x, -128, 127, 1e-7, torch.int8)[0],
    "per channel": lambda x: there_and_back("per_channel", x, SCALES, ZEROS, 0, *INT8),
    "per token": per_token,
    "in groups": in_groups,
}


@pytest.mark.parametrize("op", OPS)
def test_ops(op, device):
    x = torch.randn(48, 64)
    assert_near(tx.compile(OPS[op], (x,), device=device)(x.to(device)), OPS[op](x), 1e-6)


@pytest.mark.core
def test_a_convolution_between_quantised_values_multiplies_bytes(device):
    def convolve(x):
        weight = decomposed.dequantize_per_channel(CODES.view(48, 16, 2, 2), SCALES, None, 0, *INT8)
        return nn.functional.conv2d(
            there_and_back("per_tensor", x, 0.03, 120, 0, 255, torch.uint8), weight, padding=1
        )

    x = torch.randn(2, 16, 6, 6)
    assert_near(tx.compile(convolve, (x,), device=device)(x.to(device)), convolve(x), 1e-5)
    assert integer_products(convolve, x) == [True]
