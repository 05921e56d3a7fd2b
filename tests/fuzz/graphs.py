"""Random graphs of every op family.

Values stay small whole numbers, so that results are exact whatever the order of a sum, and comparisons and
indices can follow any op. Only the `smooth` ops round, and nothing discontinuous follows them.
"""

import contextlib
import math
import random

import torch

import tritonexec as tx
from tritonexec.ir.symbolic.algebra import evaluate

SIZES = (1, 1, 2, 2, 3, 4, 5, 6, 8, 16, 17, 48)
DTYPES = (
    torch.float32,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int32,
    torch.int64,
)
MAX_ELEMENTS = 6000
BATCH = "batch"


class Refused(Exception):
    """The op that was drawn does not suit its operand."""


def need(condition):
    if not condition:
        raise Refused


def is_static(*sizes):
    return all(isinstance(size, int) for size in sizes)


class RandomGraph:
    LENGTHS = (2, 14)  # The fewest and the most ops.
    EXTRA_OUTPUTS = 3
    SMOOTH_SHARE = 0.3

    def __init__(self, seed, dynamic=False, devices=()):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.g = tx.GraphBuilder()
        self.batch = self.g.dim(BATCH, min=1, max=20) if dynamic else None
        self.dtype = self.random.choice(DTYPES)
        self.inputs, self.states, self.constants = [], {}, 0
        self.values = [self.leaf(self.shape(), kinds="i")]
        for _ in range(self.random.randint(*self.LENGTHS)):
            with self.g.on(self.random.choice(devices)) if devices else contextlib.nullcontext():
                self.grow()
        outputs = [
            self.values[-1],
            *self.random.choices(self.values, k=self.random.randint(0, self.EXTRA_OUTPUTS)),
        ]
        outputs = [self.smooth(x) if self.random.random() < self.SMOOTH_SHARE else x for x in outputs]
        for state in self.states.values():
            fitting = [x for x in self.values if (x.shape, x.dtype) == (state.shape, state.dtype)]
            self.g.update(state, self.random.choice(fitting[-3:] or [state + 1]))
        self.graph = self.g.build(*outputs)

    def numbers(self, shape, dtype):
        return torch.randint(-3, 4, shape, generator=self.generator).to(dtype)

    def make_inputs(self, batch):
        return [self.laid_out(self.sized(value.shape, batch), value.dtype) for value in self.inputs]

    def laid_out(self, shape, dtype):
        """A tensor in a random layout: transposed, with gaps, or misaligned."""
        order = self.random.sample(range(len(shape)), len(shape))
        step, start = self.random.choice([(1, 0), (1, 0), (1, 1), (2, 0)])
        flat = self.numbers([math.prod(shape) * step + start], dtype)[start::step]
        permuted = flat.view([shape[axis] for axis in order]).permute(
            [order.index(i) for i in range(len(shape))]
        )
        return permuted if self.random.random() < 0.3 else flat.view(shape)

    @staticmethod
    def sized(shape, batch):
        return [evaluate(size, {BATCH: batch}) for size in shape]

    def fits(self, shape):
        return math.prod(self.sized(shape, 20)) <= MAX_ELEMENTS

    def shape(self):
        shape = self.random.choices(SIZES, k=self.random.randint(0, 4))
        if self.batch is not None:
            shape.insert(self.random.randint(0, len(shape)), self.batch)
        return shape if self.fits(shape) else self.shape()

    def leaf(self, shape, kinds="iiccs"):
        kind = self.random.choice(kinds) if is_static(*shape) else "i"
        need(self.fits(shape))
        if kind == "i":
            self.inputs.append(self.g.input(f"x{len(self.inputs)}", tuple(shape), self.dtype))
            return self.inputs[-1]
        if kind == "c":
            self.constants += 1
            return self.g.constant(self.numbers(shape, self.dtype), f"c{self.constants}")
        name = f"s{len(self.states)}"
        self.states[name] = self.g.state(name, self.numbers(shape, self.dtype))
        self.values.append(self.states[name])
        return self.states[name]

    def grow(self):
        while True:
            x = self.random.choice([*self.values[-2:] * 3, *self.values])
            try:
                result = self.random.choice(self.FAMILIES)(self, x)
                need(self.fits(result.shape) and result.ndim <= 6)
            except Refused:
                continue
            return self.values.append(result.to(self.dtype))

    def axis(self, x):
        need(x.ndim)
        return self.random.randrange(x.ndim)

    def partner(self, x):
        """A value that broadcasts to the shape of `x`."""
        fitting = [
            y
            for y in self.values
            if y.ndim <= x.ndim and all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1]))
        ]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return self.leaf([size if self.random.random() < 0.7 else 1 for size in x.shape])

    def indices(self, like, size):
        need(is_static(size) and size)
        return like.to(torch.int64).remainder(size)

    def pointwise(self, x):
        y = self.partner(x)
        options = [
            lambda: (x + y).clamp(-4, 4),
            lambda: (x * y).fmod(5),
            lambda: x.maximum(y),
            lambda: self.g.where(x > y, y, -x),
            lambda: x != y,
            lambda: x.abs(),
        ]
        return self.random.choice(options)()

    def reshape(self, x):
        axis = self.axis(x)
        size = x.shape[axis]
        factors = [n for n in (2, 3, 4) if is_static(size) and size and size % n == 0]
        if factors and self.random.random() < 0.5:
            factor = self.random.choice(factors)
            return x.unflatten(axis, self.random.sample([factor, size // factor], 2))
        return x.flatten(axis, self.random.randrange(axis, x.ndim)) if x.ndim > 1 else x.unsqueeze(axis)

    def permute(self, x):
        return x.permute(self.random.sample(range(x.ndim), x.ndim))

    def view(self, x):
        axis, amount = self.axis(x), self.random.randint(1, 3)
        options = [
            lambda: x.flip(axis),
            lambda: x.roll(amount, axis),
            lambda: x.slice(axis, amount - 1, None, self.random.randint(1, 2)),
            lambda: x.pad([0, 0] * (x.ndim - axis - 1) + [amount, amount - 1], value=amount - 1),
            lambda: self.g.cat([x, self.partner(x).expand(x.shape)], axis),
            lambda: x.unsqueeze(axis).expand(*x.shape[:axis], amount, *x.shape[axis:]),
            lambda: x.repeat([amount if each == axis else 1 for each in range(x.ndim)]),
        ]
        return self.random.choice(options)()

    def reduce(self, x):
        need(x.ndim and all(size > 0 for size in self.sized(x.shape, 1)))
        axes = sorted(self.random.sample(range(x.ndim), self.random.randint(1, min(x.ndim, 2))))
        keep = self.random.random() < 0.6
        options = [
            lambda: x.sum(axes, keep).fmod(5),
            lambda: x.amax(axes, keep),
            lambda: (x - x.amin(axes, True)).clamp(max=4),
            lambda: (x - x.amax(axes, True)).sum(axes, keep).fmod(5),
            lambda: x.argmax(axes[0], keep).fmod(5),
            lambda: x.cumsum(axes[0]).fmod(5),
            lambda: x.topk(1 + (self.sized(x.shape, 1)[axes[0]] > 1), axes[0], keep)[keep].fmod(5),
        ]
        return self.random.choice(options)()

    def multiply(self, x):
        need(x.ndim >= 2)
        weights = [self.leaf([x.shape[-1], columns]) for columns in [self.random.choice(SIZES)] * 2]
        options = [
            lambda: x @ weights[0],
            lambda: x @ x.transpose(-1, -2),
            lambda: (x @ weights[0]).maximum(x @ weights[1]),
            lambda: (x - x.amax(-1, True)) @ weights[0],
        ]
        return self.random.choice(options)().fmod(5)

    def convolve(self, x):
        need(
            x.ndim == 4
            and x.dtype.is_floating_point
            and is_static(x.shape[1])
            and 0 not in self.sized(x.shape, 1)
        )
        stride, groups = self.random.randint(1, 2), self.random.choice([1, x.shape[1]])
        if self.random.random() < 0.3:
            return x.max_pool2d(3, stride, 1)
        weight = self.leaf([groups * self.random.randint(1, 4), x.shape[1] // groups, 3, 3])
        return x.conv2d(weight, None, stride, 1, 1, groups).fmod(5)

    def index(self, x):
        axis = self.axis(x)
        where = self.indices(self.partner(x).expand(x.shape), x.shape[axis])
        ends = self.g.constant(torch.tensor([x.shape[axis] - 1, 0][: x.shape[axis]]))
        options = [
            lambda: x.gather(axis, where),
            lambda: x.scatter_add(axis, where, self.partner(x).expand(x.shape).sign()).fmod(5),
            lambda: x.scatter_reduce(axis, where, -x, self.random.choice(["amax", "amin"])),
            lambda: x.index_copy(
                axis, ends, self.leaf([*x.shape[:axis], ends.shape[0], *x.shape[axis + 1 :]])
            ),
        ]
        return self.random.choice(options)()

    def smooth(self, x):
        if not x.ndim or not x.dtype.is_floating_point:
            return x.to(torch.float32).tanh()
        options = [lambda: x.softmax(self.axis(x)), lambda: x.layer_norm(x.shape[-1:], eps=0.1), x.gelu]
        if x.ndim >= 2 and is_static(x.shape[-1]):
            options += [
                lambda: x.scaled_dot_product_attention(
                    x.flip(-2), -x, is_causal=self.random.random() < 0.5, scale=0.1
                )
            ] * 2
        return self.random.choice(options)()

    FAMILIES = (
        *[pointwise] * 3,
        reshape,
        reshape,
        permute,
        permute,
        view,
        view,
        reduce,
        reduce,
        multiply,
        convolve,
        convolve,
        index,
    )
