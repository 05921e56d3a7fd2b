"""Torch's failures to trace, as errors that speak of the user's inputs and code."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator, Sequence

from tritonexec.errors import Error, GraphError, UnsupportedError
from tritonexec.frontends.torch.blind_spots import TORCH_FOLDER
from tritonexec.frontends.torch.layouts import layout_error
from tritonexec.utils.reporting import PACKAGE_FOLDER, is_out_of_memory


@contextlib.contextmanager
def explained(names: Sequence[str]) -> Iterator[None]:
    """Surrounds an export, whose tensor inputs have these `names`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        text = re.split(r"\n+(?:For more information|The error above occurred)", str(error))[0].strip()
        text = re.sub(r"(?:L|inputs)\['tensors'\]\[(\d+)\]", lambda found: names[int(found[1])], text)
        text = re.sub(r"For more information, run with \S+", "", text)
        frames = traceback.extract_tb(error.__traceback__)
        users = [
            f
            for f in frames
            if not f.filename.startswith((TORCH_FOLDER, PACKAGE_FOLDER)) and "contextlib" not in f.filename
        ]
        where = f"\n  at {users[-1].filename}:{users[-1].lineno}: {users[-1].line}" if users else ""
        if re.search("DataDependent|DynamicOutputShape", type(error).__name__):
            raise UnsupportedError(
                "the source's Python code takes a branch or a shape from the values in a tensor, which "
                "torch.export cannot follow; use torch.where, torch.cond, torch._check, or "
                f'torch.compile(backend="tritonexec"){where}'
            ) from error
        if "metadata mutating ops" in text:
            raise layout_error("a tensor that it keeps", where) from error
        if "Constraints violated" in text or "ConstraintViolation" in type(error).__name__:
            raise GraphError(f"the source does not hold for all of dynamic_shapes. {text}") from error
        raise GraphError(
            f"torch.export cannot trace the source: {type(error).__name__}: {text}{where}\n"
            "If it runs in eager torch on these inputs, rewrite that line, or use "
            'torch.compile(model, backend="tritonexec"), which runs such code between its graphs'
        ) from error
