"""Has Dynamo capture stock modules that it would leave to eager torch. Other backends see no change."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.modules import transformer


def capture_stock_modules(backend: Callable[..., Any]) -> None:
    wrap_module, detect_causal_mask = VariableBuilder.wrap_module, transformer._detect_is_causal_mask

    @torch.compiler.assume_constant_result
    def is_tracing_for_backend() -> bool:
        return getattr(InstructionTranslator.current_tx().output.compiler_fn, "compiler_fn", None) is backend

    @functools.wraps(wrap_module)
    def wrap_recurrent_layers_too(builder: Any, module: torch.nn.Module) -> Any:
        if isinstance(module, torch.nn.RNNBase) and is_tracing_for_backend():
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(builder, module)
        return wrap_module(builder, module)

    def is_known_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        """Torch's branches on the mask's values, for a mere hint, and Dynamo then skips the whole model."""
        if torch.compiler.is_dynamo_compiling() and is_tracing_for_backend():
            return is_causal is True
        return detect_causal_mask(mask, is_causal, size)

    VariableBuilder.wrap_module = wrap_recurrent_layers_too  # type: ignore[method-assign, assignment]
    transformer._detect_is_causal_mask = is_known_causal
