"""A program as one file, or as bytes.

The container's tensor `program.json` has the optimised graph, before placement, and the options; every
later release reads it. `plans.json` has the plans, which only the release that wrote them reads.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tritonexec.errors import Error, GraphError, UnsupportedError
from tritonexec.frontends.json import graph_from_json
from tritonexec.ir.blame import as_graph_error
from tritonexec.ir.json.writer import graph_to_json
from tritonexec.ir.primitives.custom import custom_calls
from tritonexec.ir.symbolic import guards
from tritonexec.options import Options, Target
from tritonexec.program import devices as machine
from tritonexec.program.preparation import Prepared
from tritonexec.program.program import Program
from tritonexec.program.saved.plans import fingerprint, plans_from_json, plans_to_json, renaming
from tritonexec.program.saved.tensor_store import TensorStore
from tritonexec.program.size_rules import SizeRule
from tritonexec.utils import container
from tritonexec.utils.files import read_json, write_atomically
from tritonexec.utils.host import is_host, on_host

CustomOps = Mapping[str, Any] | Iterable[Any] | None
Devices = Mapping[str, machine.Device] | None


@on_host()
def save_program(
    program: Program, path: str | os.PathLike[str], attachments: Mapping[str, Any] | None = None
) -> None:
    """`attachments` are further JSON documents, by name."""
    store = TensorStore(tensors := _tensors_of(program))
    for name, document in (attachments or {}).items():
        store.put_json(name, document)
    with write_atomically(path) as file:
        container.write(file, tensors)


@on_host()
def load_program(
    path: str | os.PathLike[str],
    device: machine.Device | None = None,
    devices: Devices = None,
    custom_ops: CustomOps = None,
) -> Program:
    return read_saved(path, custom_ops).on(device, devices)


def read_saved(path: str | os.PathLike[str], custom_ops: CustomOps = None) -> Saved:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a saved program, got a {type(path).__name__}")
    name, supplied = os.fspath(path), _by_name(custom_ops)
    with _loading(name):
        return _parse(container.read_file(path), supplied, name)


@on_host()
def to_bytes(program: Program) -> bytes:
    container.write(stream := io.BytesIO(), _tensors_of(program))
    return stream.getvalue()


@on_host()
def from_bytes(data: bytes, device: machine.Device | None = None, custom_ops: CustomOps = None) -> Program:
    return _saved_in(data, custom_ops).on(device)


def reduce_program(program: Program) -> tuple[Any, ...]:
    """How a program pickles: as its file's bytes, so that the process that gets it compiles nothing."""
    if program.family:
        return _unpickle_family, (program.family, program.options)
    return _unpickle, (to_bytes(program), custom_calls(program.prepared.optimised))


@dataclass(frozen=True)
class Saved:
    """What a file holds, not yet on any device."""

    name: str
    prepared: Prepared
    options: Options
    example: dict[str, int]
    has_current_plans: bool
    store: TensorStore

    def on(self, device: machine.Device | None = None, devices: Devices = None) -> Program:
        """The program on this machine's devices. One of fixed sizes has its plan, stored or rebuilt."""
        virtual = {node.device for node in self.prepared.optimised.nodes if node.device}
        machine.check_virtual(machine.real_devices(devices), virtual | set(self.options.devices))
        program = self.program(_options_here(self.options, device, devices))
        if not program.symbols:
            program.prebuild()
        return program

    def attachment(self, name: str) -> Any:
        with _loading(self.name):
            return read_json(self.store.get_bytes(name)) if name in self.store.tensors else None

    def program(self, options: Options) -> Program:
        with _loading(self.name):
            program = Program(self.prepared, options, self.example)
            if self.has_current_plans and (renamed := renaming(self.options, options)):
                records = read_json(self.store.get_bytes("plans.json"))
                for variant, plan in plans_from_json(records, self.store, program, renamed):
                    program.variants.put(variant, plan)
        return program


def _tensors_of(program: Program) -> container.Tensors:
    if program.family:
        raise UnsupportedError(f"there is no one graph to save for {program.family}. {program.family.advice}")
    store, options = TensorStore(), program.options
    graph = graph_to_json(program.prepared.optimised, lambda name, tensor: store.add(tensor, label=name))
    plans = plans_to_json(program, store)
    manifest = {
        "graph": graph,
        "rules": [[guards.to_json(rule.condition), rule.node] for rule in program.prepared.rules],
        "example": program.example,
        "precision": options.precision,
        "weights": options.weights,
        "device": options.device,
        "devices": dict(options.devices),
        "plans_made_by": plans and fingerprint(program.prepared.optimised),
        "targets": {device: dataclasses.asdict(target) for device, target in options.targets.items()},
    }
    store.put_json("program.json", manifest)
    if plans:
        store.put_json("plans.json", plans)
    return store.tensors


@on_host()
def _parse(tensors: container.Tensors, custom_ops: Mapping[str, Any], name: str) -> Saved:
    store = TensorStore(tensors)
    manifest = read_json(store.get_bytes("program.json"))
    graph = graph_from_json(manifest["graph"], store.get, custom_ops)
    rules = tuple(SizeRule(guards.from_json(condition), str(node)) for condition, node in manifest["rules"])
    is_current = bool(manifest["plans_made_by"]) and manifest["plans_made_by"] == fingerprint(graph)
    options = Options(
        machine.real_device(manifest["device"], must_exist=False),
        machine.real_devices(manifest["devices"], must_exist=False),
        {device: Target(**fields) for device, fields in manifest["targets"].items()} if is_current else {},
        None if manifest["precision"] is None else str(manifest["precision"]),
        weights=manifest.get("weights") and str(manifest["weights"]),
    )
    ranges = {symbol.name: symbol for symbol in graph.symbols}
    example = {name: int(size) for name, size in manifest["example"].items()}
    if not all(ranges[name].lo <= size <= ranges[name].hi for name, size in example.items()):
        raise GraphError("it is malformed: its example's sizes are out of range")
    return Saved(name, Prepared(graph, graph, rules), options, example, is_current, store)


def _saved_in(data: bytes, custom_ops: CustomOps) -> Saved:
    with _loading("the program's bytes"):
        return _parse(container.read_bytes(data), _by_name(custom_ops), "the program's bytes")


def _options_here(saved: Options, device: machine.Device | None, devices: Devices = None) -> Options:
    """Without `devices`, a virtual device keeps the real device that it had, if this machine has it."""
    main = machine.default_device() if device is None else machine.real_device(device)
    mapping = machine.real_devices(devices)
    if devices is None:
        for name, real in saved.devices.items():
            stays = is_host(real) or (not is_host(main) and machine.exists(real))
            mapping[name] = real if stays and real != saved.device else main
    targets = machine.targets_of([main, *mapping.values()])
    tiles_for = machine.interpreter_tiles()
    return Options(main, mapping, targets, saved.precision, tiles_for=tiles_for, weights=saved.weights)


def _unpickle(data: bytes, custom_ops: CustomOps) -> Program:
    saved = _saved_in(data, custom_ops)
    gpus = saved.options.targets.values()
    if gpus and not any(gpu.model for gpu in gpus) and not machine.gpu_count():
        return saved.program(saved.options)  # `tx.build` made it for another machine's GPU.
    return saved.on(saved.options.device if machine.exists(saved.options.device) else None)


def _unpickle_family(family: Any, options: Options) -> Program:
    return Program(family, _options_here(options, options.device if machine.exists(options.device) else None))


def _by_name(custom_ops: CustomOps) -> Mapping[str, Any]:
    if isinstance(custom_ops, Mapping):
        return custom_ops
    ops: list[Any] = (
        [] if custom_ops is None else [*custom_ops] if isinstance(custom_ops, Iterable) else [custom_ops]
    )
    if not all(hasattr(op, "primitive") for op in ops):
        raise Error(f"custom_ops must be what `tx.custom_op` made, in a list or by name, got {custom_ops!r}")
    return {op.name: op for op in ops}


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    """Names the file in an error. A file may be malformed even though its checksum is right."""
    try:
        with as_graph_error("it is malformed"):
            yield
    except Error as error:
        kind = GraphError if type(error) is Error else type(error)
        raise kind(f"cannot load {name}: {error}") from None
