"""Graphs on several virtual devices, each with what eager torch makes of the same steps."""

import random

import torch

import tritonexec as tx

VIRTUAL = ("a", "b", "c")


def add_sub():
    g = tx.GraphBuilder()
    a, b, c = (g.input(name, (4,), torch.float32) for name in "ABC")
    with g.on("first"):
        total = a + b
    with g.on("second"):
        difference = (total - c).reshape(2, 2)
    return g.build(total=total, difference=difference)


STEPS = (
    lambda x, y: x + y,
    lambda x, y: (x * y).tanh(),
    lambda x, y: x.flip(0) - y,
    lambda x, y: x.flip(1),
    lambda x, y: x[:1].expand(*y.shape),
    lambda x, y: x.sum(0, keepdim=True) * 0.25 + y,
)


def scattered(seed, rows="n"):
    """A random graph with a weight and a state, whose ops lie on random devices; and its eager twin."""
    rng = random.Random(seed)
    weight = torch.randn(1, 4, generator=torch.Generator().manual_seed(seed))
    steps = [
        (rng.choice(STEPS), rng.randrange(3 + at), rng.randrange(3 + at), rng.choice((None, *VIRTUAL)))
        for at in range(8)
    ]
    chosen = [10, *rng.sample(range(11), 2)]

    def compute(x, y, w, state, apply):
        values = [x, y, w.expand(*x.shape)]
        for step, left, right, device in steps:
            values.append(apply(step, values[left], values[right], device))
        return [values[at] for at in chosen], apply(lambda s, v: s + v[0], state, values[9], steps[0][3])

    g = tx.GraphBuilder()

    def on_device(step, x, y, device):
        with g.on(device):
            return step(x, y)

    x = g.input("x", (rows, 4))
    with g.on(rng.choice((None, *VIRTUAL))):
        y, state = g.input("y", (rows, 4)), g.state("total", torch.zeros(4))
    outputs, updated = compute(x, y, g.constant(weight, "w"), state, on_device)
    g.update(state, updated)

    def eager(x, y, state):
        outputs, updated = compute(x, y, weight, state, lambda step, x, y, device: step(x, y))
        return [*outputs, updated]

    return g.build(*outputs), eager


def mapping_for(graph, real):
    used = {node.device for node in graph.nodes}
    return {name: device for name, device in zip(VIRTUAL, real) if name in used}
