import dataclasses
import itertools
import random

import pytest
import torch

import tritonexec as tx
from tritonexec.compiler.memory import check_hazards, make_plan
from tritonexec.compiler.memory.hazards import HazardError
from tritonexec.ir.symbolic.expr import Symbol
from tritonexec.ir.types import TensorType
from tritonexec.plan import Buffer, Copy, Role, Step


def buffer(key, size=64, device="cpu", role=Role.ARENA):
    return Buffer(role, key, TensorType((size,), torch.float32), (1,), device)


def step(reads, writes, device="cpu"):
    return Step(device=device, reads=tuple(reads), writes=tuple(writes))


def plan_of(*steps):
    return make_plan(steps, (), (), {})


def random_plan(rng):
    made, steps = [], []
    for key in range(rng.randint(2, 14)):
        reads = rng.sample(made[-5:], min(len(made), rng.randint(0, 3)))
        made.append(buffer(key, rng.randint(1, 300)))
        steps.append(step(reads, [made[-1], *reads[: rng.random() < 0.2]]))
    return plan_of(*steps)


def clashes(plan):
    """Brute force: two buffers share a byte and a moment."""
    times = {b: [t for t, s in enumerate(plan.steps) if b in s.reads + s.writes] for b in plan.offsets}
    return any(
        max(times[a][0], times[b][0]) <= min(times[a][-1], times[b][-1])
        and max(x, y) < min(x + a.capacity, y + b.capacity)
        for (a, x), (b, y) in itertools.combinations(plan.offsets.items(), 2)
    )


def test_a_chain_takes_turns_between_two_places():
    values = [buffer(key, 100) for key in range(6)]
    plan = plan_of(step([], values[:1]), *(step([a], [b]) for a, b in itertools.pairwise(values)))
    assert sorted(set(plan.offsets.values())) == [0, 512]
    assert plan.arena_bytes == plan.peak_live_bytes == 1024


def test_only_intermediates_take_room():
    x, y, empty = buffer(0, role=Role.INPUT), buffer(0, role=Role.OUTPUT), buffer(0, 0)
    assert plan_of(step([x, empty], [y])).arena_bytes == 0


def test_each_device_has_its_own_arena():
    a, b, c = buffer(0), buffer(1, device="cpu:1"), buffer(2, device="cpu:1")
    plan = plan_of(step([], [a]), Copy(device="cpu:1", reads=(a,), writes=(b,)), step([b], [c], "cpu:1"))
    assert plan.arena_sizes == {"cpu": 256, "cpu:1": 512}


def test_a_symbolic_size_gets_room_for_its_largest_value():
    assert plan_of(step([], [buffer(0, Symbol("n", 1, 128))])).arena_bytes == 512
    with pytest.raises(tx.UnsupportedError, match="no largest size"):
        plan_of(step([], [buffer(0, Symbol("n"))]))


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([step([buffer(0)], [buffer(0)])], "read before it is written"),
        ([step([buffer(0, role=Role.OUTPUT)], [])], "read before it is written"),
        ([step([], [buffer("w", role=Role.CONSTANT)])], "is a constant"),
        ([step([], [buffer(0)]), step([buffer(0)], [], "cpu:1")], "is used from cpu:1"),
    ],
)
def test_faulty_steps_are_refused(steps, problem):
    with pytest.raises(HazardError, match=problem):
        plan_of(*steps)


def test_a_buffer_must_lie_within_its_arena():
    with pytest.raises(HazardError, match="outside its arena"):
        check_hazards(dataclasses.replace(plan_of(step([], [buffer(0)])), arena_sizes={"cpu": 128}))


def test_the_check_agrees_with_brute_force_on_moved_buffers():
    rng, verdicts = random.Random(0), set()
    for _ in range(200):
        plan = random_plan(rng)
        assert not clashes(plan)
        offsets = {**plan.offsets, rng.choice(list(plan.offsets)): 16 * rng.randrange(200)}
        moved = dataclasses.replace(plan, offsets=offsets, arena_sizes={"cpu": 1 << 20})
        verdicts.add(clashes(moved))
        if clashes(moved):
            with pytest.raises(HazardError, match="shares bytes"):
                check_hazards(moved)
        else:
            check_hazards(moved)
    assert verdicts == {True, False}
