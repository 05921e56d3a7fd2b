"""Triton's compiler and interpreter, and the CUDA driver. Calls into their internals stay here."""
