"""Where a source's inputs seem to be while it is traced, and which results it moves somewhere else."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tritonexec.frontends.torch.disguise import HOST
from tritonexec.ir.trees import TreeSpec
from tritonexec.utils.compat import FakeTensor, pytree


def placements(examples: Sequence[Any], weights: Iterable[torch.Tensor]) -> list[list[torch.device]]:
    """Devices for the examples, to try in turn: where they are, and then together with the weights.

    Examples that are all on the host only stand for shapes and dtypes, so they go straight to the weights.
    """
    own = [x.device if torch.is_tensor(x) and not x.is_meta else None for x in examples]
    homes, gpus = [x.device for x in weights if x.ndim], [each for each in own if each and each != HOST]
    usual = next(itertools.chain(homes, gpus), HOST)
    given = [each or usual for each in own]
    together = [each if each in homes else usual for each in given]
    return [given, together] if gpus and given != together else [together]


class MovesToHost(TorchFunctionMode):
    """Follows the results of `.cpu()` and `.to("cpu")`, which do nothing in a source traced on the host."""

    def __init__(self) -> None:
        super().__init__()
        self.moved = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_dynamo_compiling():  # In a branch of `torch.cond`.
            return result
        is_move = func in (torch.Tensor.cpu, torch.Tensor.to)
        if not (is_move or self.moved):
            return result
        operands = pytree.tree_leaves((args, kwargs))
        if is_move and (func is torch.Tensor.cpu or "cpu" in (x for x in operands if isinstance(x, str))):
            result = _distinct(result, args[0])
        else:
            tensors = [x for x in operands if torch.is_tensor(x)]
            tensors = [x for x in tensors if x.ndim] or tensors[:1]
            names_a_device = any(isinstance(x, torch.device) for x in operands)
            if names_a_device or not tensors or not all(x in self.moved for x in tensors):
                is_move = func in (torch.Tensor.to, torch.Tensor.type_as)
                return _distinct(result, args[0]) if is_move and args[0] in self.moved else result
        self.moved.update({x: None for x in pytree.tree_leaves(result) if isinstance(x, FakeTensor)})
        return result


def _distinct(result: Any, operand: Any) -> Any:
    """A move that does nothing returns its operand, which must keep its own mark."""
    return torch.ops.aten.alias(result) if result is operand and isinstance(result, FakeTensor) else result


def with_result_devices(tree: TreeSpec, program: ExportedProgram, moved: Collection[int] = ()) -> TreeSpec:
    """Marks the results that eager torch would not leave on the source's own device, which is its first GPU.

    `moved` has the positions of those that the source asks for on the host, even if it has no GPU.
    """
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    usual = next((x.device for x in values if torch.is_tensor(x) and x.is_cuda), HOST)
    outputs = zip(program.graph.output_node().args[0], program.graph_signature.output_specs)
    nodes = (x for x, spec in outputs if spec.kind == OutputKind.USER_OUTPUT and isinstance(x, torch.fx.Node))
    results: Iterator[tuple[int, Any]] = enumerate(node.meta.get("val") for node in nodes)

    def marked(tree: TreeSpec) -> TreeSpec:
        if tree.kind not in ("tensor", "number"):
            return dataclasses.replace(tree, children=tuple(map(marked, tree.children)))
        position, x = next(results, (-1, None))
        if torch.is_tensor(x) and not x.is_meta and (x.device != usual or (x.is_cpu and position in moved)):
            return dataclasses.replace(tree, device=str(x.device))
        return tree

    return marked(tree)
