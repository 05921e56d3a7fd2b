"""From a kernel to Triton source and launch settings."""

from tritonexec.codegen.settings import Pointer, Tiles
from tritonexec.codegen.source import Generated, candidates, generate

__all__ = ["Generated", "Pointer", "Tiles", "candidates", "generate"]
