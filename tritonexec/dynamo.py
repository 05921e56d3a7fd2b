"""The backend of `torch.compile(model, backend="tritonexec")`, for inference.

Dynamo hands over the weights as arguments. They stay inputs, bound zero-copy, so changes to them are seen.
"""

from __future__ import annotations

import copy
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import fx
from torch.export import Dim

from tritonexec import api
from tritonexec.errors import BindingError, Error, UnsupportedError
from tritonexec.frontends.torch.owners import may_overlap
from tritonexec.ir.graph import Graph
from tritonexec.utils.lru import LruCache

if TYPE_CHECKING:
    from tritonexec.executor import Executor

OPTIONS = ("precision", "tune", "dump")
_VERSIONS_KEPT = 16


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` may hold `precision`, `tune` and `dump`, as for `tx.compile`; `max-autotune` modes tune."""
    settings = {"tune": (mode or "").startswith("max-autotune"), **(options or {})}
    if unknown := sorted(settings.keys() - OPTIONS):
        raise Error(f"the tritonexec backend has no options {unknown}; it has {list(OPTIONS)}")
    gm = _with_views_outside(gm, lambda core: _Region(core, settings))
    return gm.forward


class _Region:
    """One graph. It compiles at its first call, outside the fake tensors and guards of Dynamo's tracing."""

    def __init__(self, gm: fx.GraphModule, settings: Mapping[str, Any]) -> None:
        self.gm, self.settings = gm, settings
        self.traced = [_example(node) for node in gm.graph.find_nodes(op="placeholder")]
        self.tensors = [at for at, each in enumerate(self.traced) if torch.is_tensor(each)]
        axes = {
            size.node.expr: (position, axis)
            for position, at in enumerate(self.tensors)
            for axis, size in enumerate(self.traced[at].shape)
            if isinstance(size, torch.SymInt)
        }
        numbers = {
            at: getattr(each, "node", None) for at, each in enumerate(self.traced) if at not in self.tensors
        }
        # An integer that is a tensor's size is read from it. Any other is baked in, a version for each value.
        self.sizes = {
            at: axes[number.expr] for at, number in numbers.items() if number and number.expr in axes
        }
        self.baked = [at for at in numbers if at not in self.sizes]
        self.versions: LruCache[Any, Executor] = LruCache(_VERSIONS_KEPT)

    def __call__(self, *args: Any) -> Sequence[Any]:
        tensors, key = [args[at] for at in self.tensors], tuple([args[at] for at in self.baked])
        ex = self.versions.get_or_make(key, lambda: self._compile(args, dynamic=True))
        if ex.program.symbols and not _accepts(ex, tensors):
            exact = (key, tuple([each.shape for each in tensors]))
            ex = self.versions.get_or_make(exact, lambda: self._compile(args, dynamic=False))
        if not torch.is_grad_enabled() or not any(each.requires_grad for each in tensors):
            return ex(*tensors)
        with torch.no_grad():
            results = ex(*tensors)
        origin = next(each for each in tensors if each.requires_grad)
        return [
            _NoGradient.apply(origin, [x]) if torch.is_tensor(x) and x.is_floating_point() else x
            for x in results
        ]

    def _compile(self, args: Sequence[Any], dynamic: bool) -> Executor:
        template = [each if at in self.baked else None for at, each in enumerate(args)]
        forward, positions, sizes = self.gm.forward, self.tensors, self.sizes

        def region(*inputs: torch.Tensor) -> tuple[Any, ...]:
            given = dict(zip(positions, inputs)) | {
                at: inputs[i].shape[axis] for at, (i, axis) in sizes.items()
            }
            return tuple(forward(*(given.get(at, baked) for at, baked in enumerate(template))))

        tensors = tuple(args[at] for at in self.tensors)
        shapes = [
            {axis: Dim.AUTO for axis, size in enumerate(self.traced[at].shape) if dynamic and _varies(size)}
            for at in self.tensors
        ]
        ex = api.compile(region, tensors, device=self._device(), dynamic_shapes=shapes, **self.settings)
        _refuse_shared_writes(ex, tensors)
        return ex

    def _device(self) -> torch.device:
        results = [_example(each) for each in self.gm.graph.output_node().all_input_nodes]
        devices = {each.device for each in results if torch.is_tensor(each)}
        if len(devices) > 1:
            raise UnsupportedError(
                f"one graph returns tensors on several devices: {sorted(map(str, devices))}"
            )
        devices = devices or {self.traced[at].device for at in self.tensors} or {torch.device("cpu")}
        return max(devices, key=str)


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run with gradients enabled, and fails only where they are asked for."""

    @staticmethod
    def forward(context: Any, origin: torch.Tensor, boxed: list[torch.Tensor]) -> torch.Tensor:
        return boxed[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnsupportedError(
            "tritonexec is for inference and does not compute gradients; train with another backend"
        )


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _storage(value: Any) -> int | None:
    return value.untyped_storage()._cdata if torch.is_tensor(value) else None


def _varies(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _accepts(ex: Executor, tensors: Sequence[torch.Tensor]) -> bool:
    """Export may have assumed more of the sizes than Dynamo checks."""
    try:
        ex.output_shapes(*tensors)
    except BindingError:
        return False
    return True


def _refuse_shared_writes(ex: Executor, tensors: Sequence[torch.Tensor]) -> None:
    graph = cast(Graph, ex.program.source)
    touched = graph.results | {update.target for update in graph.updates}
    used = [x for node, x in zip(graph.inputs, tensors) if graph.users[node] or node in touched]
    for update in graph.updates:
        written = tensors[graph.inputs.index(update.target)]
        if sum(may_overlap(written, each) for each in used) > 1:
            raise UnsupportedError("the graph writes to an input that overlaps another of its inputs")


def _with_views_outside(
    gm: fx.GraphModule, compiled: Callable[[fx.GraphModule], Callable[..., Sequence[Any]]]
) -> fx.GraphModule:
    """A graph that calls the compiled part of `gm`, and then takes those views that it returns.

    An executor's results share storage with nothing, but later code may write through a returned view.
    """
    inputs, returned = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node().all_input_nodes
    owners = Counter(_storage(_example(node)) for node in {*inputs, *returned})
    views: dict[fx.Node, None] = {}
    same: dict[fx.Node, fx.Node] = {}  # In-place ops, which return their first operand.
    needed: dict[fx.Node, None] = {}
    waiting = [(node, owners[_storage(_example(node))] > 1) for node in returned]
    for node, is_shared in waiting:
        if node in views or node in same or node in needed or node.op == "placeholder":
            continue
        base = next(iter(node.all_input_nodes), None) if is_shared else None
        if base is None or not _shares(node, base):
            needed[node] = None
        elif _example(node) is _example(base):
            same[node] = base
            waiting.append((base, True))
        else:
            views[node] = None
            waiting += [(each, each is base) for each in node.all_input_nodes]

    core = copy.copy(gm)
    core.graph = copy.deepcopy(gm.graph)
    twins = dict(zip(gm.graph.nodes, core.graph.nodes))
    core.graph.output_node().args = (tuple(twins[node] for node in needed),)
    core.recompile()

    outer = fx.Graph()
    new = {node: outer.placeholder(node.name) for node in inputs}
    region = compiled(core)
    results = outer.call_function(lambda *args: region(*args), tuple(new.values()), name="region")
    new |= {node: outer.call_function(operator.getitem, (results, at)) for at, node in enumerate(needed)}
    for node in gm.graph.nodes:
        if node in views or node.op == "output":
            new[node] = outer.node_copy(node, new.__getitem__)
        elif node in same:
            new[node] = new[same[node]]
    return fx.GraphModule(gm, outer)


def _shares(node: fx.Node, base: fx.Node) -> bool:
    mine, theirs = (_example(each) for each in (node, base))
    mine, theirs = (each[0] if isinstance(each, tuple | list) and each else each for each in (mine, theirs))
    return node.op != "call_module" and _storage(mine) is not None and _storage(mine) == _storage(theirs)
