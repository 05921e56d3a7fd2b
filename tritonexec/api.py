"""The three ways in: `compile`, `build` and `load`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from tritonexec.backends.cuda import cuda_torch
from tritonexec.errors import Error, UnsupportedError
from tritonexec.ir.family import GraphFamily, Member, NarrowedGraph
from tritonexec.ir.graph import Constant
from tritonexec.ir.size_choices import check_choices
from tritonexec.options import Options, Target
from tritonexec.program.devices import (
    Device,
    check_virtual,
    default_device,
    interpreter_tiles,
    real_device,
    real_devices,
    targets_of,
)
from tritonexec.program.examples import example_sizes
from tritonexec.program.ownership import Owner, with_state
from tritonexec.program.preparation import recipes_of
from tritonexec.program.program import Program, SizeChoices
from tritonexec.program.staged import program_of
from tritonexec.program.traced_cases import TracedCases
from tritonexec.utils.host import is_host
from tritonexec.utils.reporting import listed, only_our_errors

if TYPE_CHECKING:
    from tritonexec.executor import Executor

PRECISIONS = ("tf32", "float16", "bfloat16")
WEIGHTS = ("int8", "int4", "float8")

PathLike = str | os.PathLike[str]


@only_our_errors("compiling")
def compile(
    source: Any,
    example_inputs: Any = None,
    *,
    device: Device | None = None,
    dynamic_shapes: Any = None,
    precision: str | None = None,
    tune: bool = False,
    share: Executor | None = None,
    devices: Mapping[str, Device] | None = None,
    dump: PathLike | None = None,
    weights: str | None = None,
) -> Executor:
    """Fuses `source` into Triton kernels, plans its memory, and returns an executor.

    Args:
        source: A `Graph`, a function of tensors, an `nn.Module`, an `ExportedProgram`, an
            `onnx.ModelProto`, or the path of a `.json`, `.onnx` or `.pt2` file.
        example_inputs: A tuple, or a dict by name. Functions and modules need them.
        device: `"cuda[:n]"`, or `"cpu"` for Triton's interpreter. The default is the current GPU, if
            there is one and `TRITON_INTERPRET` is not 1.
        dynamic_shapes: As for `torch.export.export`.
        precision: `"tf32"`, `"float16"` or `"bfloat16"` to compute less exactly inside the graph.
        tune: Whether to time candidate kernels on the GPU, and cache the winners.
        share: An executor whose weights and state of the same name the new one uses.
        devices: The real device of each virtual one. Those left out go to `device`.
        dump: A folder that gets the graph as text after each pass, and the fused kernels.
        weights: `"int8"`, `"int4"` or `"float8"` to store the constant weights of matrix products in.
    """
    from tritonexec.executor import Executor

    if share is not None and not isinstance(share, Executor):
        raise Error(f"share must be an executor, got a {type(share).__name__}")
    if device is None and share is not None:
        device = share.program.options.device
    mapping = real_devices(devices)
    main = default_device() if device is None else real_device(device)
    options = _options(main, mapping, targets_of([main, *mapping.values()]), precision, tune, dump, weights)
    program = _program(source, example_inputs, dynamic_shapes, options, share.program.states if share else ())
    if share is not None:
        _check_sharing_order(program, share.program)
        _check_baked_weights(program, share.program)
    program.prebuild_fixed()
    return Executor(program, share)


@only_our_errors("building")
def build(
    source: Any,
    example_inputs: Any = None,
    *,
    target: str = "sm_90",
    dynamic_shapes: Any = None,
    precision: str | None = None,
    tune: bool = False,
    devices: Mapping[str, Device] | None = None,
    sizes: SizeChoices | None = None,
    dump: PathLike | None = None,
    weights: str | None = None,
) -> Program:
    """Compiles `source` for a GPU that need not be here, and returns a program to save.

    Args:
        target: The GPU's architecture, such as `"sm_80"` or `"sm_90"`.
        sizes: The dynamic sizes to build plans for, as in `{"length": range(1, 513)}`. The default is every
            size in their ranges if that takes at most 24 plans, and otherwise the example's sizes. An input
            whose value decides the graph may be named too, with the values to build for.

    The other arguments are those of `compile`. Only `tune` needs a GPU, of that architecture.
    """
    from tritonexec.backends.triton.compilation import parse_target

    if not isinstance(target, str):
        raise Error(f'target must be the name of an architecture, such as "sm_90", got {target!r}')
    check_choices(sizes)
    main, gpu = _gpu_to_tune_on(parse_target(target)) if tune is True else ("cuda:0", parse_target(target))
    mapping = real_devices(devices, must_exist=tune is True)
    targets = {device: gpu for device in (main, *mapping.values()) if not is_host(device)}
    options = _options(main, mapping, targets, precision, tune, dump, weights)
    program = _program(source, example_inputs, dynamic_shapes, options)
    if sizes is None:
        program.prebuild_usual()
    elif program.calling:
        program.prebuild(sizes)
    elif sizes and program.pipeline and program.cases:  # A loop whose length is named can be unrolled.
        program.cases.prebuild(sizes)
    elif sizes or not program.family:
        program.prebuild(sizes)
    if sizes and program.cases and not program.calling and len(members := program.cases.items()) == 1:
        member, only = members[0]
        return only if isinstance(member, Member) and not member.premise.outputs else program
    return program


def load(
    path: PathLike,
    device: Device | None = None,
    *,
    devices: Mapping[str, Device] | None = None,
    custom_ops: Mapping[str, Any] | Iterable[Any] | None = None,
) -> Executor:
    """Opens a file that `save` wrote. Its kernels are used if they suit `device`, and else rebuilt.

    Args:
        devices: The real device of each virtual one, in place of the mapping that was saved.
        custom_ops: The custom ops that the graph uses, as a list or by name. A file holds no Python.
    """
    from tritonexec.executor import Executor
    from tritonexec.program.saved.contents import load_program

    return Executor(load_program(path, device, devices, custom_ops))


def _options(
    device: str,
    devices: dict[str, str],
    targets: dict[str, Target],
    precision: object,
    tune: object,
    dump: object,
    weights: object,
) -> Options:
    if isinstance(precision, torch.dtype):
        precision = str(precision).removeprefix("torch.")
    if precision is not None and not (isinstance(precision, str) and precision in PRECISIONS):
        raise Error(f"precision must be None or one of {list(PRECISIONS)}, got {precision!r}")
    if weights is not None and not (isinstance(weights, str) and weights in WEIGHTS):
        raise Error(f"weights must be None or one of {list(WEIGHTS)}, got {weights!r}")
    if not isinstance(tune, bool):
        raise Error(f"tune must be True or False, got {tune!r}")
    if dump is not None and not isinstance(dump, str | os.PathLike):
        raise Error(f"dump must be the path of a folder, got {dump!r}")
    folder = None if dump is None else os.fspath(dump)
    return Options(
        device, devices, targets, precision, tune and bool(targets), folder, interpreter_tiles(), weights
    )


def _program(
    source: Any,
    example_inputs: Any,
    dynamic_shapes: Any,
    options: Options,
    shared_state: Collection[str] = (),
) -> Program:
    from tritonexec.frontends import to_graph

    graph = to_graph(source, example_inputs, dynamic_shapes, tuple(options.devices))
    known = set() if isinstance(graph, GraphFamily) else {node.device for node in graph.nodes if node.device}
    if isinstance(source, torch.nn.Module):  # A submodule such as dropout leaves no node.
        known |= {name for name, _ in source.named_modules(remove_duplicate=False) if name}
    check_virtual(options.devices, known)
    if isinstance(graph, GraphFamily):
        return Program(graph, options)
    example = example_sizes(graph, source, example_inputs)
    fallback = graph.fallback if isinstance(graph, NarrowedGraph) else None
    # An ONNX fallback keeps the source's weights, so a copy of them would double the memory.
    owner = Owner(None if fallback and fallback.derive else graph)
    program = program_of(with_state(graph, shared_state), options, example, fallback, owner)
    if fallback and isinstance(program.cases, TracedCases):
        for member in fallback.known:
            with contextlib.suppress(UnsupportedError):  # A call at its sizes meets the same error.
                program.cases.add(program, member)
    return program


def _check_sharing_order(program: Program, earlier: Program) -> None:
    for node in (node for part in earlier.parts for node in part.prepared.source.nodes):
        if isinstance(node.op, Constant) and node.op.name in program.states:
            raise Error(
                f"this graph writes {node.op.name!r}, which the shared executor only reads, and so treats as "
                "a constant. Compile the one that writes first, and give it as share= to the other"
            )


def _check_baked_weights(program: Program, earlier: Program) -> None:
    """A weight whose values have shaped a graph is not read in a run, so sharing cannot change it."""
    new, old = (
        {
            name: x
            for each in recipes_of([part.prepared for part in one.parts])
            for name, x in each.names.baked.items()
        }
        for one in (program, earlier)
    )
    written = [*(new.keys() & earlier.states), *(old.keys() & program.states)]
    differing = [name for name in new.keys() & old.keys() if not torch.equal(new[name], old[name])]
    if names := sorted({*written, *differing}):
        raise Error(
            f"the values of {listed(names)} have shaped one of the graphs, but the other writes them or has "
            "other values: choose with torch.where or torch.cond, and not in Python"
        )


def _gpu_to_tune_on(target: Target) -> tuple[str, Target]:
    for device, present in targets_of(f"cuda:{index}" for index in range(cuda_torch.gpu_count())).items():
        if present.capability == target.capability:
            return device, present
    raise Error(f"tuning times kernels on a GPU, and this machine has no sm_{target.capability} GPU")
