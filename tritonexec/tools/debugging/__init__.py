"""Looks inside a run: at any value of the source graph, and at where it differs from the reference."""

from tritonexec.tools.debugging.checking import CheckReport, check
from tritonexec.tools.debugging.values import value_of

__all__ = ["CheckReport", "check", "value_of"]
