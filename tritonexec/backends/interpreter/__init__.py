"""Runs kernels on the CPU in Triton's interpreter, corrected to compute what a GPU computes."""

from tritonexec.backends.interpreter.launch import interpret
from tritonexec.backends.interpreter.memory import KernelError

__all__ = ["KernelError", "interpret"]
