"""The graphs in graphs/ compute what they say they do."""

from pathlib import Path

import pytest
import torch

import tritonexec as tx
from graphs import camera

GRAPHS = Path(camera.__file__).parent


@pytest.mark.core
def test_the_camera_demo(device, capsys):
    assert camera.main(["--device", device]) == 0
    printed = capsys.readouterr().out
    assert "@triton.jit" in printed and "1 kernel launch and 0 bytes" in printed
    assert printed.count("agrees with eager torch") == 3


def test_add_sub(device):
    a, b, c = torch.randn(3, 4, device=device)
    results = tx.compile(GRAPHS / "add_sub.json", device=device)(a, b, c)
    torch.testing.assert_close(results, (a + b, a + b - c), rtol=0, atol=0)


def test_rope_at_two_sizes(device):
    executor = tx.compile(str(GRAPHS / "rope.json"), device=device)
    for batch, length in [(1, 3), (2, 17)]:
        x = torch.randn(batch, length, 256, device=device).half()
        cos, sin = torch.randn(2, length, 64, device=device).half()
        heads = x.view(batch, length, 4, 64).transpose(1, 2)
        expected = heads * cos + torch.cat([-heads[..., 32:], heads[..., :32]], -1) * sin
        torch.testing.assert_close(executor(x, cos, sin), expected, rtol=0, atol=0)


def test_the_moving_average_keeps_its_background(device):
    executor = tx.compile(GRAPHS / "moving_average.json", device=device)
    background = torch.zeros(48, 64, device=device)
    for frame in torch.randint(0, 64, (3, 48, 64), dtype=torch.uint8, device=device):
        assert torch.equal(executor(frame), (frame - background).abs() > 25)
        background += (frame - background) / 8
    torch.testing.assert_close(executor.state["background"], background)
