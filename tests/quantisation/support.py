import torch

import tritonexec as tx


def rounded(weight, kind):
    """What `weights=` promises, written apart from it."""
    w = weight.detach().float()
    if kind == "int4":
        groups = w.unflatten(-1, (-1, int(torch.tensor(w.shape[-1]).gcd(torch.tensor(64)))))
        scale = (groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8).to(weight.dtype).float()
        return ((groups / scale).round().clamp(-8, 7) * scale).flatten(-2)
    scale = w.abs().amax(-1, keepdim=True) / (127 if kind == "int8" else 448)
    return ((w / scale).round() if kind == "int8" else (w / scale).to(torch.float8_e4m3fn).float()) * scale


def stored_bytes(plan):
    return sum(each.nbytes for each in plan.constants.values())


def assert_near(actual, expected, tolerance):
    error = (actual.cpu().double() - expected.double()).abs().max()
    assert actual.shape == expected.shape and error <= tolerance * expected.double().abs().max()


def integer_products(source, *example):
    """For each matmul that sm_90 would launch, whether it multiplies bytes on tensor cores."""
    launches = tx.build(source, example or None).plan.launches
    return [".s32.s8.s8" in each.ptx for each in launches if each.name.startswith("matmul")]
