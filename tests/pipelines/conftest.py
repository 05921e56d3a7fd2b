from tests.runtime.conftest import gpu, unchecked  # noqa: F401
