"""Graph construction. Composites such as gelu and layer norm are written here, once for all frontends."""

# Each module registers its ops as it is imported.
from tritonexec.builder import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolution,
    einsum,
    factories,
    indexing,
    joining,
    linalg,
    logic,
    norms,
    pooling,
    random,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    slicing,
    transcendental,
)
from tritonexec.builder.core import OPS, GraphBuilder, Value, broadcast, op

__all__ = ["OPS", "GraphBuilder", "Value", "broadcast", "op"]
