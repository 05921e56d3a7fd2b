"""Triton's compiler and interpreter, and the CUDA driver. Every private or version-bound call lives here."""
