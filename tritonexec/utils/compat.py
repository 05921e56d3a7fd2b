"""Every private name of torch that tritonexec uses, so that a new release breaks one file at most."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

pytree = _pytree


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share storage. Unlike `data_ptr`, it works for fake and empty ones too."""
    return tensor.untyped_storage()._cdata


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_name(op: OpOverload) -> str:
    return op._overloadname


def can_decompose(op: OpOverload) -> bool:
    """Whether `op.decompose` has a definition to run."""
    return op._can_decompose()


@functools.cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """Torch's table of ops that it can write in simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table


def disable_python_dispatcher() -> AbstractContextManager[Any]:
    return torch._C._DisablePythonDispatcher()


def is_data_dependent(expression: Any) -> bool:
    """Whether a sympy expression has a symbol that stands for a value in a tensor."""
    from torch.utils._sympy.symbol import SymT, symbol_is_type

    kinds = (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT)
    return any(symbol_is_type(symbol, kinds) for symbol in expression.free_symbols)


def raw_stream_getter() -> Callable[[int], int]:
    """The function from a GPU's index to its current stream's handle, at 2% of the public call's cost."""
    return torch._C._cuda_getCurrentRawStream


def cuda_sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def tensor_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test, in one C call, that as many distinct tensors have these types, devices, shapes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
