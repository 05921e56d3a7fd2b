"""Names the backend to `torch.compile`, for a checkout in which no entry point is installed to do so.

It imports neither torch nor the backend. Dynamo loads the entry point when the backend is first asked for.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_REGISTRY = "torch._dynamo.backends.registry"


def install() -> None:
    if _REGISTRY in sys.modules:
        _register(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _RegistryFinder())


def _register(registry: ModuleType) -> None:
    from importlib.metadata import EntryPoint

    entry_point = EntryPoint("tritonexec", "tritonexec.dynamo:backend", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(entry_point.name, entry_point)


class _RegistryFinder(MetaPathFinder):
    """Finds Dynamo's registry as Python would, and registers the backend once that is imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _REGISTRY else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
