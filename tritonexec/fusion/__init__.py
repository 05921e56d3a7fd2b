"""From a graph to kernels."""

from tritonexec.fusion.assemble import Fused, fuse

__all__ = ["Fused", "fuse"]
