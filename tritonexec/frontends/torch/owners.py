"""The modules and tensors that a source reaches, and their protection from what tracing does to them."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

# Past this many objects a search has left the model for the rest of the program. What it then misses
# still compiles, without its names.
_SEARCH_LIMIT = 10_000


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same storage, as tied weights are."""
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def may_overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def span(x: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))
        return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize

    return bool(a.numel() and b.numel()) and span(a)[0] < span(b)[1] and span(b)[0] < span(a)[1]


@dataclass(frozen=True)
class Owners:
    modules: dict[str, nn.Module]  # The outermost ones. A lone module has the empty name.
    tensors: dict[str, torch.Tensor]  # Theirs and loose ones, each with a name of its own.

    @staticmethod
    def of(source: Any) -> Owners:
        found = dict(_reachable(source))
        modules = {name: each for name, each in found.items() if isinstance(each, nn.Module)}
        inner = {id(sub) for module in modules.values() for sub in module.modules() if sub is not module}
        modules = {name: module for name, module in modules.items() if id(module) not in inner}
        if len(modules) == 1:
            modules = {"": modules.popitem()[1]}
        tensors: dict[str, Any] = {}
        for prefix, module in modules.items():
            tensors |= dict(module.named_parameters(prefix)) | dict(module.named_buffers(prefix))
        loose = [item for prefix, module in modules.items() for item in _attributes(module, prefix)]
        for name, each in [*loose, *found.items()]:
            if torch.is_tensor(each):
                tensors.setdefault(name, each)
        return Owners(modules, tensors)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[Snapshot]:
        """Undoes what tracing does to attributes. Fake tensors take its other writes, save to scalars."""
        scalars = [(x, x.detach().clone()) for x in self.tensors.values() if x.numel() == 1 and not x.is_meta]
        snapshot = Snapshot(self)
        try:
            yield snapshot
        finally:
            snapshot.restore()
            for tensor, value in scalars:
                if not torch.equal(tensor.data, value):
                    tensor.data.copy_(value)


class Snapshot:
    """What the modules' attributes are bound to, down through their lists, dicts and objects."""

    def __init__(self, owners: Owners) -> None:
        held = [item for prefix, module in owners.modules.items() for item in _attributes(module, prefix)]
        tables = [(name, vars(each) if _is_record(each) else each) for name, each in held]
        self._tables = [(name, x, x.copy()) for name, x in tables if isinstance(x, dict | list | set | deque)]

    def held_twice(self) -> frozenset[Hashable]:
        """The `identity` of each tensor that is in several places."""
        held = (x for _, _, saved in self._tables for x in _contents(saved) if torch.is_tensor(x))
        counts = Counter(identity(x) for x in held if x.layout == torch.strided)
        return frozenset(key for key, count in counts.items() if count > 1)

    def assignments(self) -> Iterator[tuple[str, Any, torch.Tensor]]:
        """Each place that has been given a tensor since: its name, what it held, and the tensor."""
        for name, table, saved in self._tables:
            before = saved if isinstance(saved, dict) else dict(enumerate(saved))
            for key, new in table.items() if isinstance(table, dict) else enumerate(table):
                if torch.is_tensor(new) and new is not before.get(key):
                    yield (
                        f"{name.removesuffix('_buffers').strip('.')}.{key}".lstrip("."),
                        before.get(key),
                        new,
                    )

    def restore(self) -> None:
        for _, table, saved in self._tables:
            if list(map(id, _contents(table))) != list(map(id, _contents(saved))):
                table.clear()
                table.update(saved) if isinstance(table, dict | set) else table.extend(saved)


def _contents(table: Any) -> list[Any]:
    return [*table, *table.values()] if isinstance(table, dict) else list(table)


def _is_record(value: Any) -> bool:
    """Whether the attributes of `value` belong to the model, unlike those of a class or a logger."""
    if isinstance(value, nn.Module | SimpleNamespace):
        return True
    is_standard = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return hasattr(value, "__dict__") and not (is_standard or isinstance(value, type | torch.Tensor))


def _members(name: str, value: Any) -> list[tuple[str, Any]]:
    if _is_record(value):
        items = list(vars(value).items())
    elif isinstance(value, dict):
        items = list(value.items())
    else:
        items = list(enumerate(value)) if isinstance(value, list | tuple | deque) else []
    is_plain = int | float | str | None
    return [(f"{name}.{key}".lstrip("."), each) for key, each in items if not isinstance(each, is_plain)]


def _attributes(module: nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """The submodules, and all that their attributes hold."""
    waiting: deque[tuple[str, Any]] = deque(module.named_modules(prefix=prefix))
    seen = {id(each) for _, each in waiting}
    while waiting:
        name, value = waiting.popleft()
        yield name, value
        for member in _members(name, value):
            if id(member[1]) not in seen:
                seen.add(id(member[1]))
                waiting.append(member)


def _reachable(source: Any) -> Iterator[tuple[str, Any]]:
    """The modules and tensors that a callable refers to, by way of closures, globals and attributes."""
    waiting: deque[tuple[str, Any]] = deque([("", source)])
    seen, names, home = {id(source): source}, set(), None
    while waiting and len(seen) < _SEARCH_LIMIT:
        name, value = waiting.popleft()
        members: list[tuple[str, Any]] = []
        if isinstance(value, nn.Module | torch.Tensor):
            while name in names:
                name += "_"
            names.add(name)
            yield name, value
        elif inspect.ismethod(value):
            members = [(name, value.__self__)]
        elif isinstance(value, functools.partial):
            members = [(name, value.func), *_members("args", value.args), *value.keywords.items()]
        elif inspect.isfunction(value):
            home = home or value.__module__
            members = _variables(value) if value.__module__ == home else []
        else:
            members = _members(name, value)
        waiting += [member for member in members if id(member[1]) not in seen]
        seen |= {id(each): each for _, each in members}


def _variables(function: Any) -> list[tuple[str, Any]]:
    codes, found = [function.__code__], []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append((name, cell.cell_contents))
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        loaded = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
        found += [(name, function.__globals__[name]) for name in loaded if name in function.__globals__]
    return found
