"""Turns fusion's tasks into a plan's steps: each kernel gets its tiles, its source and its binary."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from tritonexec.backends.triton.compilation import compile_all
from tritonexec.compiler import tuning
from tritonexec.compiler.codegen import Pointer
from tritonexec.compiler.fusion.tasks import KernelTask, OpaqueTask, Task
from tritonexec.compiler.tuning.scheduling import Problem, Schedule, interpreted
from tritonexec.ir.symbolic.expr import upper
from tritonexec.ir.symbolic.indices import dense_strides
from tritonexec.ir.types import TensorType
from tritonexec.options import Options
from tritonexec.plan import Buffer, Launch, Role, Step


def make_steps(tasks: Sequence[Task], options: Options) -> list[Step]:
    problems = {
        position: _problem(task, options, in_chain=len(tasks) > 1)
        for position, task in enumerate(tasks)
        if isinstance(task, KernelTask)
    }
    schedules: dict[tuple[str, Problem], Schedule] = {}
    for device in dict.fromkeys(task.device for task in tasks):
        own = {each: tasks[i].buffers for i, each in problems.items() if tasks[i].device == device}
        on_gpu = device in options.targets
        chosen = (
            tuning.schedule(own, device, options) if on_gpu else {each: interpreted(each) for each in own}
        )
        schedules |= {(device, problem): schedule for problem, schedule in chosen.items()}
    steps = [
        _launch(task, schedules[task.device, problems[position]])
        if isinstance(task, KernelTask)
        else _step(task)
        for position, task in enumerate(tasks)
    ]
    return [_with_scratch(step, position) for position, step in enumerate(_with_binaries(steps, options))]


def _problem(task: KernelTask, options: Options, in_chain: bool) -> Problem:
    target = options.targets.get(task.device)
    pointers = tuple(
        Pointer(each.type.dtype, each.aligned, each.role is Role.CONSTANT) for each in task.buffers
    )
    dependent = in_chain and target is not None and target.features.has_dependent_launch
    return Problem(task.kernel, pointers, target or options.tiles_for, dependent)


def _launch(task: KernelTask, schedule: Schedule) -> Launch:
    return Launch(
        device=task.device,
        reads=task.reads,
        writes=task.writes,
        origins=task.origins,
        code=schedule.generated.code,
        arguments=(*task.buffers, *schedule.generated.sizes),
        grid=(schedule.generated.programs, 1, 1),
        binary=schedule.binary,
        bytes_moved=task.bytes_moved,
        tensor_flops=schedule.generated.tensor_flops,
        trips=schedule.generated.trips,
        in_place=task.in_place,
    )


def _step(task: Task) -> Step:
    assert isinstance(task, OpaqueTask)
    # An operand may be a reshaped buffer. The op sees the new shape, and the plan keeps the buffer itself.
    seen = [
        dataclasses.replace(buffer, type=wanted, strides=dense_strides(wanted.shape))
        if wanted != buffer.type
        else buffer
        for buffer, wanted in zip(task.buffers, task.types)
    ]
    step = task.op.step(
        tuple(seen[: task.operand_count]), tuple(seen[task.operand_count :]), task.device, task.origins
    )
    if not isinstance(step, Launch):
        return step
    own = dict(zip(seen, task.buffers))
    return dataclasses.replace(
        step,
        reads=tuple(own[each] for each in step.reads),
        writes=tuple(own[each] for each in step.writes),
        arguments=tuple(own[each] if isinstance(each, Buffer) else each for each in step.arguments),
        in_place=frozenset((own[read], own[written]) for read, written in step.in_place),
    )


def _with_binaries(steps: list[Step], options: Options) -> list[Step]:
    """Compiles the users' own kernels."""
    steps = list(steps)
    for device, target in options.targets.items():
        bare = {
            i: s for i, s in enumerate(steps) if isinstance(s, Launch) and s.device == device and not s.binary
        }
        binaries = compile_all([launch.code for launch in bare.values()], target)
        for position, launch in bare.items():
            steps[position] = dataclasses.replace(launch, binary=binaries[launch.code])
    return steps


def _with_scratch(step: Step, position: int) -> Step:
    if not isinstance(step, Launch) or step.binary is None or not step.binary.scratch_bytes:
        return step
    size = step.binary.scratch_bytes * math.prod(map(upper, step.grid))
    scratch = Buffer(
        Role.ARENA, -1 - position, TensorType((size,), torch.uint8), (1,), step.device, name="scratch"
    )
    return dataclasses.replace(step, scratch=scratch, writes=(*step.writes, scratch))
