"""Binds tensors to plans and runs them. It knows nothing of the compiler."""
