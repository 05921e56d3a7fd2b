"""Runs the PTX that Triton compiles for sm_75 to sm_90 and sm_120, on a CPU. It is only for the tests.

The threads of many programs step together, each as one element of a NumPy array. The emulator finds wrong
values, stray and misaligned accesses, races on global memory, and accesses before `griddepcontrol.wait`. It
says nothing of time or of `ptxas`, trusts Triton's ordering of shared memory, and computes approximate
functions exactly.
"""

from emulator.fault import Fault
from emulator.launching import Counts, launch, parameter_sizes
from emulator.memory import PointerArgument

__all__ = ["Counts", "Fault", "PointerArgument", "launch", "parameter_sizes"]
