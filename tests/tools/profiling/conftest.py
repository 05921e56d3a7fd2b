from tests.runtime.conftest import gpu, gpus, on, unchecked

__all__ = ["gpu", "gpus", "on", "unchecked"]
