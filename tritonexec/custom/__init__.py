"""Users' own Triton kernels as ops."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

SUPPRESS = "tritonexec.suppress"


def built_in(names: Collection[str]) -> dict[str, Any]:
    """Those of these ops that the package itself defines. Defining one imports Triton."""
    if SUPPRESS not in names:
        return {}
    from tritonexec.custom.suppression import suppress

    return {SUPPRESS: suppress}
