"""Graph construction. Composites such as gelu and layer norm are written here, once for all frontends."""

import importlib
import pkgutil

from tritonexec.builder.core import OPS, GraphBuilder, Value, broadcast, op

# Each module registers its ops as it is imported.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPS", "GraphBuilder", "Value", "broadcast", "op"]
