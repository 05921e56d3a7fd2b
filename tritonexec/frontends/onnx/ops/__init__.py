"""The direct lowerings, a module for each family of ops."""

import importlib
import pkgutil

from tritonexec.frontends.onnx.lowering import LOWERINGS

# Each module registers its ops as it is imported.
for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["LOWERINGS"]
