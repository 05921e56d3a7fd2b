"""From a graph to kernels."""

from tritonexec.compiler.fusion.assemble import Fused, fuse

__all__ = ["Fused", "fuse"]
