"""Barriers, the wait for the previous kernel, and exchanges within a warp."""

from __future__ import annotations

from typing import Any

import numpy as np

from emulator.fault import Fault
from emulator.instructions.access import COMBINERS
from emulator.instructions.table import Scope, executes, ignore
from emulator.parser import PtxInstruction
from emulator.threads import WARP_SIZE, Threads

executes("fence membar", r"[\w:]+")(ignore)
executes("griddepcontrol.launch_dependents")(ignore)
executes("bar.warp.sync", scope=Scope.WARP)(ignore)


@executes("bar.sync barrier.sync", "aligned", scope=Scope.PROGRAM)
def _barrier(threads: Threads, instruction: PtxInstruction) -> None:
    if len(instruction.operands) > 1:
        raise Fault("an unknown instruction: a barrier for part of a program")
    threads.barriers_passed += threads.active


@executes("griddepcontrol.wait")
def _wait_for_previous_kernel(threads: Threads, instruction: PtxInstruction) -> None:
    threads.must_wait &= ~threads.active


@executes("trap")
def _trap(threads: Threads, instruction: PtxInstruction) -> None:
    raise Fault("a trap")


@executes("shfl.sync", "up down bfly idx", scope=Scope.WARP)
def _shuffle(threads: Threads, instruction: PtxInstruction) -> None:
    targets, source, *controls, _ = instruction.operands
    distance, limits = (threads.get(each, "s32") for each in controls)
    lane, distance, segment_mask = threads.lane, distance & 31, limits >> 8 & 31
    first = lane & segment_mask
    bound, mode = first | limits & 31 & ~segment_mask, instruction.modifiers[1]
    if mode == "idx":
        other = first | distance & ~segment_mask
    else:
        other = lane ^ distance if mode == "bfly" else lane - distance if mode == "up" else lane + distance
    in_range = other >= bound if mode == "up" else other <= bound
    values = threads.get(source, "b32")[threads.numbers + np.where(in_range, other - lane, 0)]
    for target, result in zip(targets.split("|"), (values, in_range)):
        threads.set(target.strip(), result)


@executes("redux.sync", "add min max and or xor", scope=Scope.WARP)
def _reduce_warp(threads: Threads, instruction: PtxInstruction) -> None:
    target, source, members = instruction.operands
    _require_whole_warps(threads, members)
    combine = COMBINERS[instruction.modifiers[1]]
    x = threads.get(source, instruction.types[0])
    threads.set(target, combine.reduce(x.reshape(-1, WARP_SIZE), 1, x.dtype).repeat(WARP_SIZE))


@executes("vote.sync", "all any ballot", scope=Scope.WARP)
def _vote(threads: Threads, instruction: PtxInstruction) -> None:
    target, source, members = instruction.operands
    _require_whole_warps(threads, members)
    votes = threads.get(source, "pred").reshape(-1, WARP_SIZE)
    if "ballot" in instruction.modifiers:
        result: Any = np.packbits(votes, 1, bitorder="little").view(np.uint32)[:, 0]
    else:
        result = votes.all(1) if "all" in instruction.modifiers else votes.any(1)
    threads.set(target, result.repeat(WARP_SIZE))


@executes("elect.sync", scope=Scope.WARP)
def _elect(threads: Threads, instruction: PtxInstruction) -> None:
    _require_whole_warps(threads, instruction.operands[1])
    threads.set(instruction.operands[0].split("|")[1].strip(), threads.lane == 0)


def _require_whole_warps(threads: Threads, members: str) -> None:
    if (threads.get(members, "s32")[threads.active] != -1).any():
        raise Fault("an unknown instruction: an exchange within part of a warp")
