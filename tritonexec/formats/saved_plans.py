"""The part of a saved program that spares compiling: its plans and cubins. It can always be left unread."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import tritonexec
from tritonexec.buckets import Variant
from tritonexec.formats.plan_records import read_records, write_records
from tritonexec.formats.tensor_store import TensorStore
from tritonexec.options import Options
from tritonexec.plan import Plan
from tritonexec.primitives.transfers import HostProgram, OnHost, is_host
from tritonexec.program import Program


class _Stale(Exception):
    """A plan was made with a custom kernel other than the one supplied now."""


@functools.cache
def fingerprint() -> dict[str, str]:
    """What made a plan. The sources are hashed too, since they change more often than the version."""
    root, digest = Path(tritonexec.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return {"tritonexec": tritonexec.__version__, "sources": digest.hexdigest(), "triton": _triton_version()}


def plans_to_json(program: Program, store: TensorStore) -> list[Any] | None:
    """The plans that run from cubins alone. The interpreter would have to run a file's Python."""

    def refer(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": store.add(value), "shape": list(value.shape)}
        if isinstance(value, bytes):
            return {"cubin": store.add_bytes("cubins", value)}
        if isinstance(value, HostProgram):
            return {"host": value.serial}
        return {"kernel": _kernel_identity(value)}

    kept = [(variant, plan) for variant, plan in program.variants.items() if _is_compiled(plan)]
    return write_records(kept, refer) if kept and program.options.targets else None


def plans_from_json(
    records: list[Any],
    store: TensorStore,
    program: Program,
    renamed: Mapping[str, str],
    custom_ops: Mapping[str, Any],
) -> list[tuple[Variant, Plan]]:
    ops = [node.op for node in program.graph.nodes]
    hosts = {op.function.serial: op.function for op in ops if isinstance(op, OnHost)}
    kernels = {_kernel_identity(op.kernel): op.kernel for op in custom_ops.values()}

    def resolve(reference: Any) -> Any:
        match reference:
            case {"tensor": name, "shape": shape}:
                return store.get(name).view(shape)
            case {"cubin": name}:
                return store.get_bytes(name)
            case {"host": serial}:
                return hosts[serial]
            case {"kernel": identity} if identity not in kernels:
                raise _Stale
        return kernels[reference["kernel"]]

    try:
        return [
            (variant, plan) for variant, plan in read_records(records, resolve, renamed) if _is_compiled(plan)
        ]
    except _Stale:
        return []


def renaming(saved: Options, options: Options) -> dict[str, str] | None:
    """Each saved device's counterpart, if the saved plans suit `options`.

    They do if the virtual devices group alike, on GPUs of the same architecture with enough shared memory.
    """
    pairs = {(saved.device, options.device)} | {
        (saved.devices.get(name, saved.device), options.devices.get(name, options.device))
        for name in (*saved.devices, *options.devices)
    }
    if not len(pairs) == len({old for old, _ in pairs}) == len({new for _, new in pairs}):
        return None
    for old, new in pairs:
        if is_host(old) != is_host(new):
            return None
        if not is_host(old):
            before, now = saved.targets[old], options.targets[new]
            if before.capability != now.capability or before.shared_bytes > now.shared_bytes:
                return None
    return dict(pairs)


def _is_compiled(plan: Plan) -> bool:
    return all(launch.binary is not None and not is_host(launch.device) for launch in plan.launches)


def _kernel_identity(kernel: Any) -> str:
    return hashlib.sha256(kernel.src.encode()).hexdigest()


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")  # Much quicker than importing it.
    except importlib.metadata.PackageNotFoundError:
        return str(importlib.import_module("triton").__version__)
