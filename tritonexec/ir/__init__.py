"""Dimensions, index expressions, tensor types and the graph."""

from tritonexec.ir.symbolic import expr  # noqa: F401  (first, since it finishes by importing the algebra)
