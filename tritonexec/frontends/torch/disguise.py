"""Makes an op's graph independent of where its operands live.

Inside an op, torch picks an implementation by device: cuDNN's, or a fused CUDA kernel. That choice adds
guards on sizes, and brings in ops that only CUDA has. So while an op runs, its fake tensors report the host,
and torch takes the same path as for a module on the CPU. Between ops they are on their GPU, so tests of
`x.is_cuda`, moves and autocast work as in eager torch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tritonexec.frontends.torch import patches
from tritonexec.utils import compat
from tritonexec.utils.compat import FakeTensor, OpOverload, pytree

HOST = torch.device("cpu")


@contextlib.contextmanager
def ops_as_on_host() -> Iterator[None]:
    """Surrounds a trace."""
    with _Disguise(None).installed() if torch.cuda.is_available() else contextlib.nullcontext():
        yield


def call_as_on_host(definition: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls an op's definition on fake tensors. Such a call bypasses the dispatcher."""
    devices = (x.device if torch.is_tensor(x) else x for x in pytree.tree_leaves((args, kwargs)))
    gpu = next((each for each in devices if isinstance(each, torch.device) and each.type == "cuda"), None)
    if gpu is None:
        return definition(*args, **kwargs)
    args, kwargs = pytree.tree_map_only(torch.device, lambda _: HOST, (args, kwargs))
    with _Disguise(torch.device("cuda", gpu.index or 0)).installed():
        return definition(*args, **kwargs)


class _Disguise:
    """While `gpu` is set, fake tensors there report the host, and those made for the host are put there."""

    def __init__(self, gpu: torch.device | None) -> None:
        self.gpu = gpu

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patches.relabel_fakes(
                shown=lambda device: HOST if device == self.gpu else device,
                made=lambda device: self.gpu if self.gpu and device == HOST else device,
            ),
            patches.intercept_ops(self._run),
        ):
            yield

    @contextlib.contextmanager
    def _hiding(self, gpu: torch.device | None) -> Iterator[None]:
        outer, self.gpu = self.gpu, gpu
        try:
            yield
        finally:
            self.gpu = outer

    def _run(self, op: OpOverload, run: Callable[..., Any], is_autocast: bool, args: Any, kwargs: Any) -> Any:
        if is_autocast:  # Autocast casts only what it sees on a GPU, and then calls the op again.
            with self._hiding(None):
                return run(*args, **kwargs)
        # The ops inside this one need a look of their own only if autocast may still cast them.
        with (
            contextlib.nullcontext() if torch.is_autocast_enabled("cuda") else patches.without_interception()
        ):
            if not self.gpu and (gpu := _only_gpu(op, args, kwargs)):
                try:
                    return self._run_hiding(gpu, run, args, kwargs)
                except GuardOnDataDependentSymNode:
                    raise
                except (RuntimeError, AssertionError):
                    pass  # CUDA may take these arguments where the CPU does not. If not, it raises too.
            return run(*args, **kwargs)

    def _run_hiding(self, gpu: torch.device, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A real tensor, such as a plain attribute, cannot be disguised. So a fake one stands in for it."""
        originals = {}

        def faked(x: torch.Tensor) -> torch.Tensor:
            fake = x if isinstance(x, FakeTensor) else compat.fake_mode().from_tensor(x, static_shapes=True)
            originals[id(fake)] = x
            return fake

        args, kwargs = pytree.tree_map_only(torch.Tensor, faked, (args, kwargs))
        with self._hiding(gpu):
            result = run(*args, **kwargs)
        return originals.get(id(result), result)


def _only_gpu(op: OpOverload, args: Any, kwargs: Any) -> torch.device | None:
    """The GPU on which an op of the trace stays. None if it is on the host, names a device, or has two."""
    operands = pytree.tree_leaves((args, kwargs))
    if not compat.fake_mode() or op in compat.LIFTS or any(isinstance(x, torch.device) for x in operands):
        return None
    tensors = [x for x in operands if torch.is_tensor(x)]
    devices = {x.device for x in tensors if x.ndim or not x.is_cpu}
    if len(devices) != 1 or (device := devices.pop()).type != "cuda":
        return None
    # An op on a wrapper, such as a quantised weight or a row of `vmap`, comes back with what is inside.
    is_wrapped = any(hasattr(x, "__tensor_flatten__") or torch.func.debug_unwrap(x) is not x for x in tensors)
    return None if is_wrapped else device
