"""From a kernel to Triton source and launch settings."""

from tritonexec.compiler.codegen.settings import Pointer, Tiles
from tritonexec.compiler.codegen.source import Generated, candidates, generate

__all__ = ["Generated", "Pointer", "Tiles", "candidates", "generate"]
