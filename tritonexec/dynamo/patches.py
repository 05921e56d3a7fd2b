"""Our patches of Dynamo and of stock modules, which change only what is captured for our backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from tritonexec.utils.compat import TRACE_LOCK, pytree

_LOCK_SECONDS = 60


def capture_stock_modules(backend: Callable[..., Any]) -> Callable[[], bool]:
    """Has Dynamo capture stock modules that it would leave to eager torch. Other backends see no change.

    Returns a test of whether Dynamo is capturing its caller for `backend`.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.builder import VariableBuilder
    from torch.nn.modules import transformer

    wrap_module, detect_causal_mask = VariableBuilder.wrap_module, transformer._detect_is_causal_mask
    flatten_parameters = nn.RNNBase.flatten_parameters

    @torch.compiler.assume_constant_result
    def is_tracing_for_backend() -> bool:
        return getattr(InstructionTranslator.current_tx().output.compiler_fn, "compiler_fn", None) is backend

    @functools.wraps(wrap_module)
    def wrap_recurrent_layers_too(builder: Any, module: torch.nn.Module) -> Any:
        if isinstance(module, torch.nn.RNNBase) and is_tracing_for_backend():
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(builder, module)
        return wrap_module(builder, module)

    def is_capturing() -> bool:
        return torch.compiler.is_dynamo_compiling() and is_tracing_for_backend()

    def is_known_causal(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
        """Torch's version branches on the mask's values, which makes Dynamo skip the whole model."""
        return is_causal is True if is_capturing() else detect_causal_mask(mask, is_causal, size)

    @functools.wraps(flatten_parameters)
    def flatten_unless_capturing(layer: nn.RNNBase) -> None:
        """On a GPU it reads the weights' addresses, which would break the graph."""
        if not is_capturing():
            flatten_parameters(layer)

    nn.RNNBase.flatten_parameters = flatten_unless_capturing  # type: ignore[method-assign, assignment]
    vars(is_known_causal)["__prepare_scriptable__"] = lambda: detect_causal_mask  # For `torch.jit.script`.
    VariableBuilder.wrap_module = wrap_recurrent_layers_too  # type: ignore[method-assign, assignment]
    transformer._detect_is_causal_mask = is_known_causal
    return is_capturing


def retry_dynamo_ops(backend: Callable[..., Any], patches: Callable[[], AbstractContextManager[Any]]) -> None:
    """Where an op fails on fake CUDA tensors while Dynamo captures for `backend`, runs it under `patches`."""
    from torch._dynamo import utils

    run_node = utils.run_node

    def run_or_retry(output: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        try:
            return run_node(output, node, args, kwargs, module)
        except Exception:
            is_ours = getattr(getattr(output, "compiler_fn", None), "compiler_fn", None) is backend
            is_on_gpu = any(torch.is_tensor(x) and x.is_cuda for x in pytree.tree_leaves((args, kwargs)))
            # The thread that holds the lock may be waiting for Dynamo's, which this one holds.
            if not (is_ours and is_on_gpu and TRACE_LOCK.acquire(timeout=_LOCK_SECONDS)):
                raise
        try:
            with patches():
                return run_node(output, node, args, kwargs, module)
        finally:
            TRACE_LOCK.release()

    utils.run_node = run_or_retry  # type: ignore[assignment]
