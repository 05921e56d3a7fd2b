"""Users' own Triton kernels as ops."""
