"""Short random graphs that aim at what a compiler's analysis of integers gets wrong.

Triton infers which values are consecutive, constant or divisible, and vectorises by that. So sizes here are
mostly multiples of 16, and indices start below zero, wrap round, and change width.
"""

import torch

from tests.fuzz.graphs import RandomGraph, is_static, need

INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int32, torch.int64, torch.int64)
STEPS = (1, 2, 3, 4, 7, 8, 16, 16, 32, 48, 64, 128)


class IndexGraph(RandomGraph):
    LENGTHS = (1, 4)
    EXTRA_OUTPUTS = 0
    SMOOTH_SHARE = 0

    def shape(self):
        long = self.random.choice([16, 32, 64, 128, 256, 512, 1024, 40, 257])
        if self.batch is not None:
            long = self.batch * self.random.choice([1, 4, 16, 16, 32, 64])
        shape = self.random.choices([1, 2, 2, 3, 4, 16], k=self.random.choice([0, 1, 1, 2]))
        shape.insert(self.random.choice([0, len(shape)]), long)
        return shape if self.fits(shape) else self.shape()

    def step(self):
        return self.random.choice(STEPS)

    def signed_step(self):
        return self.step() * self.random.choice([1, 1, -1])

    def ramp(self, x, axis):
        """Consecutive integers along the axis, which may start below zero, run backwards or overflow."""
        dtype = self.random.choice(INTEGERS)
        ramp = self.g.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
        start = self.random.choice([-self.step(), -self.step(), -4 * self.step(), 0, 2**31 - self.step()])
        if self.random.random() < 0.5:
            return (ramp * self.random.choice([1, 1, 1, -1, 2]) + start).to(dtype)
        return ramp.to(dtype) - self.random.choice([16, 32, 64, 5])

    def divided(self, a):
        by = min(self.step(), 64) * (self.random.choice([1, 1, -1]) if a.dtype.is_signed else 1)
        options = [
            lambda: a.remainder(by),
            lambda: a.fmod(by),
            lambda: a.div(by, rounding_mode="floor"),
            lambda: a.div(by, rounding_mode="trunc"),
            lambda: a >> abs(by) % 7,
            lambda: a & abs(by) - 1,
            lambda: (a < by).to(a.dtype),
        ]
        return self.random.choice(options)()

    def divide_a_ramp(self, x):
        value = self.divided(self.ramp(x, self.axis(x)))
        if self.random.random() < 0.3:
            value = self.divided(value.to(self.random.choice(INTEGERS)))
        return x.fmod(2) + value.clamp(max=120).to(torch.int16).fmod(61).to(x.dtype)

    def divide_an_aligned_ramp(self, x):
        """Triton trusts most what starts on a multiple of the divisor, and is added to a dense load."""
        ramp = self.g.arange(x.shape[-1] if x.ndim else 1) - self.random.choice([16, 64, 128])
        other = self.g.input(f"x{len(self.inputs)}", ramp.shape, torch.int64)
        self.inputs.append(other)
        by = self.random.choice([4, 8, 16])
        return x.fmod(2) + (other + self.random.choice([ramp.fmod(by), ramp % by, ramp // by])).fmod(61).to(
            x.dtype
        )

    def gather_at_a_ramp(self, x):
        axis = self.axis(x)
        need(self.sized(x.shape, 1)[axis] > 0)
        ramp = self.ramp(x, axis)
        index = (self.divided(ramp) if self.random.random() < 0.5 else ramp).to(torch.int64)
        return x.index_select(axis, index.flatten().remainder(x.shape[axis]))

    def roll(self, x):
        need(x.ndim and 0 not in self.sized(x.shape, 1))
        return x.roll(self.signed_step(), self.random.choice([None, self.axis(x), -1]))

    def pad(self, x):
        axis, mode = (
            self.axis(x),
            self.random.choice(["constant", "constant", "reflect", "replicate", "circular"]),
        )
        smallest = self.sized(x.shape, 1)[axis]
        widths = [
            self.random.choice([0, self.signed_step() if mode == "constant" else self.step()]) for _ in "ab"
        ]
        need(
            -sum(min(each, 0) for each in widths) < smallest
            and (mode == "constant" or max(widths) < smallest)
        )
        if mode == "constant":
            return x.pad([0, 0] * (x.ndim - axis - 1) + widths, value=self.random.randint(0, 1))
        rows = x.movedim(axis, -1)
        padded = rows.reshape(1, -1, rows.shape[-1]).pad(widths, mode)
        return padded.reshape(*rows.shape[:-1], padded.shape[-1]).movedim(-1, axis)

    def pick(self, x):
        """Leaves gaps, so that flattening needs a division."""
        axis = self.axis(x)
        need(x.ndim > 1 and is_static(x.shape[axis]) and x.shape[axis] > 1)
        return (x.select(axis, 1) if self.random.random() < 0.5 else x.slice(axis, 1)).flatten()

    def slide(self, x):
        axis, width = self.axis(x), self.random.choice([2, 4, 16])
        need(self.sized(x.shape, 1)[axis] >= width)
        return x.unfold(axis, width, self.random.choice([1, width // 2, width])).flatten(-2)

    def change_width(self, x):
        dtype = self.random.choice([*INTEGERS, torch.float16, torch.bfloat16, torch.float64])
        other = self.g.input(f"x{len(self.inputs)}", x.shape, dtype)
        self.inputs.append(other)
        return (x.abs().to(dtype) * other).fmod(5)

    FAMILIES = (
        *[divide_a_ramp, roll] * 3,
        *[divide_an_aligned_ramp, gather_at_a_ramp, pad, pick, RandomGraph.reshape] * 2,
        slide,
        change_width,
        RandomGraph.permute,
        RandomGraph.view,
        RandomGraph.reduce,
    )
