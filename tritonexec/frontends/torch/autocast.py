"""Makes the casts of `torch.autocast` explicit.

Export records an op before autocast has seen it: with its operands as the source passed them, and its result
as autocast made it. The casts between are learnt from torch's own autocast kernels, run on fake tensors.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.node import map_arg

from tritonexec.errors import UnsupportedError
from tritonexec.frontends.torch.aliasing import Alias
from tritonexec.frontends.torch.decomposition import leaves, map_leaves
from tritonexec.frontends.torch.exported import Exported, without_vmap
from tritonexec.frontends.torch.lowering import AtenLowering
from tritonexec.ir.types import HALVES, dtype_name
from tritonexec.utils import compat
from tritonexec.utils.autocast import DEVICE_TYPES, DISPATCH_KEYS, State, current, entered
from tritonexec.utils.compat import FakeTensor, OpOverload, schema_of
from tritonexec.utils.host import on_host

BLOCK = "wrap_with_autocast"  # The higher-order op that export makes of a `with torch.autocast(...)`.


class Call(NamedTuple):
    """An op on fake tensors."""

    op: OpOverload
    args: Any
    kwargs: Any

    @property
    def floats(self) -> list[FakeTensor]:
        return [x for x in leaves((self.args, self.kwargs), FakeTensor) if x.is_floating_point()]

    @property
    def dtypes(self) -> list[torch.dtype]:
        """Those of the float operands, and then any that the call asks for."""
        return [*(x.dtype for x in self.floats), *leaves((self.args, self.kwargs), torch.dtype)]


def lower(lowering: AtenLowering, state: State, op: OpOverload, args: Any, kwargs: Any, traced: Any) -> Any:
    """`lowering.lower`, for an op that was traced under the autocast `state`."""
    call = Call(op, *map_leaves((args, kwargs), lambda x: x.traced if isinstance(x, Alias) else x))
    if _target_dtype(call, state) is None:
        return lowering.lower(op, args, kwargs, traced)
    if not _has_kernel(call, state):
        return lowering.decompose(op, args, kwargs, traced, entered(state)(op.decompose))
    inner, operands = _redispatched(call, state), leaves((args, kwargs), Alias)

    def cast(like: Any) -> Any:
        if not isinstance(like, FakeTensor):
            return like
        if (x := next(operands)).traced.dtype == like.dtype:
            return x
        return lowering.fresh(x.read().to(like.dtype), x.traced.to(like.dtype), x.follows_input)

    args, kwargs = map_leaves((inner.args, inner.kwargs), cast)
    return lowering.lower(inner.op, args, kwargs, traced)


def in_block(state: State, device_type: str, dtype: torch.dtype, enabled: bool, *_: Any) -> State:
    """The state inside a block of autocast, given the arguments of its node."""
    return {**state, device_type: dtype if enabled else None}


def ready_to_lower(exported: Exported) -> tuple[Exported, State]:
    """The program without `vmap`, and the autocast around it. Call this where the source was traced."""
    module = exported.program.graph_module
    around = _inferred(module) if exported.module_names is None else current()
    calling = replace(exported.calling, refused_autocasts=_differing(module, around))
    exported = replace(exported, calling=calling)
    with on_host(), entered(around):
        batched = without_vmap(exported)
    if batched is exported:
        return exported, around
    # Tracing again has written out the casts of autocast's own kernels, and lost those inside other ops.
    for call, _, blocks in _calls(module):
        if _target_dtype(call, state := {**around, **blocks}) and not _has_kernel(call, state):
            raise UnsupportedError(
                f"torch loses the autocast of {call.op} in a source that uses vmap: cast the op's operands "
                "yourself, inside torch.autocast(..., enabled=False)"
            )
    return batched, {}


def _calls(module: fx.GraphModule, blocks: State | None = None) -> Iterator[tuple[Call, Any, State]]:
    """Each op of a graph and its subgraphs, with its result and what the source's own blocks have set."""
    blocks = blocks or {}
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload):
            fakes = map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
            yield Call(node.target, *map_leaves(fakes, _plain)), node.meta.get("val"), blocks
        elif node.op == "call_function":
            inner = in_block(blocks, *node.args) if getattr(node.target, "__name__", "") == BLOCK else blocks
            for each in node.all_input_nodes:
                if each.op == "get_attr" and isinstance(body := getattr(module, each.target), fx.GraphModule):
                    yield from _calls(body, inner)


def _plain(x: Any) -> Any:
    """A new fake tensor for a row of `vmap`, which is dead by now, or for one that carries a real tensor."""
    inner = torch.func.debug_unwrap(x) if torch.is_tensor(x) else None
    if isinstance(inner, FakeTensor) and (inner is not x or inner.constant is not None):
        return inner.new_empty(x.shape)
    return x


def _differing(module: fx.GraphModule, around: State) -> tuple[str, ...]:
    """The dtypes of autocast under which the program would be another than it is under `around`."""
    kinds = {(call.op, *call.dtypes, *blocks.items()): (call, blocks) for call, _, blocks in _calls(module)}

    def differs(dtype: torch.dtype) -> bool:
        other = dict.fromkeys(DEVICE_TYPES, dtype)
        try:
            return any(
                _target_dtype(call, {**other, **blocks}) != _target_dtype(call, {**around, **blocks})
                or _is_widened_resize(call, {**other, **blocks})
                for call, blocks in kinds.values()
            )
        except Exception:  # Autocast refuses some ops, and some mixtures of the half types.
            return True

    return tuple(dtype_name(dtype) for dtype in HALVES if differs(dtype))


def _is_widened_resize(call: Call, state: State) -> bool:
    """CUDA's autocast resizes in float32, but the op of `F.interpolate` hides the one that it casts."""
    is_resize = "upsample_" in call.op.name() and state.get("cuda") is not None
    return is_resize and any(x.is_cuda and x.dtype in HALVES for x in call.floats)


def _inferred(module: fx.GraphModule) -> State:
    """The autocast under which a program was exported. It shows in results that have the dtype of a cast."""
    state: dict[str, torch.dtype] = {}
    for call, results, blocks in _calls(module):
        result, types = next(leaves(results, FakeTensor), None), {x.dtype for x in call.floats}
        if result is None or (kind := result.device.type) in blocks or types <= {result.dtype}:
            continue
        half = next((each for each in (result.dtype, *types) if each in HALVES), None)
        is_promoted = result.dtype not in HALVES and (result.dtype in types or len(types) > 1)
        if half and not is_promoted and _target_dtype(call, {kind: half}) == result.dtype:
            # A cast to float32 shows that autocast is on, and only a cast to a half type shows to which.
            state[kind] = half if half == result.dtype else state.get(kind, half)
    return state


def _has_kernel(call: Call, state: State) -> bool:
    kinds = {x.device.type for x in call.floats}
    return any(call.op.has_kernel_for_dispatch_key(DISPATCH_KEYS[kind]) for kind in kinds if state.get(kind))


def _target_dtype(call: Call, state: State) -> torch.dtype | None:
    """The dtype to which autocast casts the op, or else the first op of its decomposition that it casts."""
    if not any(state.get(x.device.type) for x in call.floats) or not _makes_tensors(call.op):
        return None
    if _has_kernel(call, state):
        before, after = call.dtypes, _redispatched(call, state).dtypes
        return next((new for old, new in zip([*before, None], after) if new != old), None)
    if not compat.can_decompose(call.op):
        return None
    with entered({}):
        return _Search(lambda inner: _target_dtype(inner, state)).first_in(call.op.decompose, call)


def _makes_tensors(op: OpOverload) -> bool:
    """Autocast leaves alone the ops that give views or numbers, and those that write in place."""
    returns = schema_of(op).returns
    return any("Tensor" in str(each.type) and each.alias_info is None for each in returns)


def _redispatched(call: Call, state: State) -> Call:
    """The call that the op's autocast kernel makes after its casts. It has the same tensors, in order."""

    def unless_cast(inner: Call) -> Call | None:
        return inner if _makes_tensors(inner.op) else None

    with entered(state):
        return _Search(unless_cast).first_in(call.op, call)


class _Found(Exception):
    pass


class _Search(compat.TorchDispatchMode):
    """Runs a function on fake tensors, up to the first op for which `look` has an answer."""

    def __init__(self, look: Callable[[Call], Any]) -> None:
        super().__init__()
        self._look = look

    def first_in(self, function: Callable[..., Any], call: Call) -> Any:
        fake_mode = call.floats[0].fake_mode
        unguarded = fake_mode.shape_env.suppress_guards if fake_mode.shape_env else contextlib.nullcontext
        try:
            # Without inference mode, autograd would decompose each op before this mode saw it.
            with torch.inference_mode(), compat.enable_python_dispatcher(), unguarded(), fake_mode, self:
                function(*call.args, **call.kwargs)
        except _Found as found:
            return found.args[0]
        return None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (answer := self._look(Call(op, args, kwargs or {}))) is not None:
            raise _Found(answer)
        return op(*args, **kwargs or {})
