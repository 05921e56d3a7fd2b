"""Camera frames to a normalised model input, in one kernel and with no copies: `python graphs/camera.py`.

It runs on the GPU if there is one, and else runs the same kernel in Triton's interpreter.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch

import tritonexec as tx

GRAPH = Path(__file__).with_name("camera.json")


def in_eager_torch(frames: torch.Tensor) -> torch.Tensor:
    """What camera.json says, as eight ops with a tensor between each pair."""
    mean = torch.tensor([0.485, 0.456, 0.406], device=frames.device).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225], device=frames.device).view(3, 1, 1)
    planes = frames[:, 8:232, 48:272].flip(3).permute(0, 3, 1, 2)
    return ((planes / 255 - mean) / std).half()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(argv).device

    executor = tx.compile(GRAPH, device=device)
    frames = torch.empty(2, 240, 320, 3, dtype=torch.uint8, device=device)
    pixels = torch.empty(2, 3, 224, 224, dtype=torch.float16, device=device)
    executor.set_input_zero_copy("frames", frames)
    executor.set_output_zero_copy("pixels", pixels)

    plan = executor.plan
    for launch in plan.launches:
        print(launch.source)
    where = "in Triton's interpreter" if device == "cpu" else f"on {torch.cuda.get_device_name(device)}"
    print(f"{len(plan.launches)} kernel launch and {plan.arena_bytes} bytes of intermediates, {where}")

    agrees = True
    for shot in range(3):
        frames.random_(0, 256)  # The camera fills the bound buffer ...
        executor.run()  # ... and the kernel reads it there, and writes straight into `pixels`.
        expected = in_eager_torch(frames)
        close = torch.allclose(pixels, expected, rtol=1e-3, atol=1e-5)
        difference = (pixels - expected).abs().max().item()
        verdict = "agrees with" if close else "DIFFERS from"
        print(f"shot {shot}: {verdict} eager torch; largest difference {difference:g}")
        agrees &= close
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
