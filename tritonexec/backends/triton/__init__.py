"""Triton's compiler, driven with no GPU."""
