"""What each instruction does. Importing a module here adds its instructions to the table."""

from emulator.instructions import access, conversion, floats, integers, synchronisation, tensor_cores, tma
from emulator.instructions.table import Decoded, decode

__all__ = [
    "Decoded",
    "access",
    "conversion",
    "decode",
    "floats",
    "integers",
    "synchronisation",
    "tensor_cores",
    "tma",
]
