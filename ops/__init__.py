"""Hand-written Triton kernels that plug into graphs as custom ops. Copy one to start your own."""

from ops.elementwise import add, leaky_relu, multiply, subtract
from ops.reshaping import deinterleave, reshape, transpose

__all__ = ["add", "deinterleave", "leaky_relu", "multiply", "reshape", "subtract", "transpose"]
