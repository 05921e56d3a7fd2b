"""The primitive ops: each with its type rule, its meaning in torch, and its scalar or index rule."""

from tritonexec.primitives.bits import Bitcast
from tritonexec.primitives.contractions import Attention, Matmul
from tritonexec.primitives.indexing import Gather, Scatter
from tritonexec.primitives.opaque import Opaque
from tritonexec.primitives.pointwise import FUNCTIONS, Cast, Pointwise
from tritonexec.primitives.reductions import Reduce, Scan, TopK
from tritonexec.primitives.sources import Full, Iota
from tritonexec.primitives.views import Concat, Expand, Pad, Permute, Remap, Reshape, Slice, View

__all__ = [
    "FUNCTIONS",
    "Attention",
    "Bitcast",
    "Cast",
    "Concat",
    "Expand",
    "Full",
    "Gather",
    "Iota",
    "Matmul",
    "Opaque",
    "Pad",
    "Permute",
    "Pointwise",
    "Reduce",
    "Remap",
    "Reshape",
    "Scan",
    "Scatter",
    "Slice",
    "TopK",
    "View",
]
