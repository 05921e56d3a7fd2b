"""The CUDA driver, and torch's streams and device memory."""
