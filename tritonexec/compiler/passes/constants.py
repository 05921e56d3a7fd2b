"""Making, naming and reading constants.

Executors share weights by name. So a derived constant's name is a digest of its sources' names and of its
recipe: two graphs that prepare a weight in the same way arrive at the same name, and no others do.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch

from tritonexec.compiler.rewriting import MAX_VIEWS, Replacements, filled, number, rewrite, sole_user
from tritonexec.ir.graph import Constant, Graph, Node, Op
from tritonexec.ir.primitives import Bitcast, Cast, Expand, Iota, Permute, Pointwise, Reshape, View
from tritonexec.ir.primitives.checks import static
from tritonexec.ir.primitives.pointwise import is_widening
from tritonexec.ir.symbolic.algebra import evaluate
from tritonexec.ir.symbolic.expr import Index, Symbol, Var, variables_of
from tritonexec.ir.symbolic.indices import inverse_order, loop_index, stride_order
from tritonexec.ir.types import TensorType

_names: weakref.WeakKeyDictionary[Node, str] = weakref.WeakKeyDictionary()
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Ledger:
    """What the passes have done with constants. A program needs it to take new weights."""

    # What to store whatever it holds, so that the kernels compiled for earlier weights still serve.
    kept: frozenset[str] = frozenset()
    stored: set[str] = field(default_factory=set)
    successors: dict[Op, Node] = field(default_factory=dict)  # See `supersede`.


_ledger: ContextVar[Ledger] = ContextVar("ledger")


@contextlib.contextmanager
def noting(ledger: Ledger) -> Iterator[None]:
    token = _ledger.set(ledger)
    try:
        yield
    finally:
        _ledger.reset(token)


def is_kept(recipe: str, sources: Sequence[Node]) -> bool:
    return derived_name(recipe, sources) in _ledger.get(Ledger()).kept


def gather_constants(graph: Graph) -> Graph:
    """Holds each weight once, dense and on the CPU, even if several names and layouts share it."""
    held: dict[tuple[object, ...], Constant] = {}

    def rule(node: Node, new: Replacements) -> Node | None:
        if not isinstance(node.op, Constant):
            return None
        whole = node.op.tensor.detach()
        tensor = whole[tuple(slice(None if stride else 1) for stride in whole.stride())]  # Undoes broadcasts.
        order = stride_order(tensor.stride())
        if tensor.is_contiguous() or not tensor.permute(order).is_contiguous():
            order = list(range(tensor.ndim))
        dense = tensor.permute(order)
        place = dense.device, dense.data_ptr(), dense.shape, dense.stride(), dense.dtype
        if place not in held:
            is_same = order == sorted(order) and tensor.shape == whole.shape
            name = node.op.name if is_same else derived_name(f"{order}{list(dense.shape)}", [node])
            held[place] = Constant(name, dense.cpu().contiguous())
        stored = _stored_or_formula(node, held[place])
        permuted = node.derive(Permute(inverse_order(order)), stored)
        return supersede(node, node.derive(Expand(node.type.shape), permuted))

    return rewrite(graph, rule)


def store(like: Node, tensor: torch.Tensor, recipe: str, sources: Sequence[Node]) -> Node:
    """A node for `tensor`, which `recipe` made from `sources`."""
    dense = tensor.contiguous()
    if dense.untyped_storage().nbytes() > dense.nbytes:
        dense = dense.clone()  # A slice must not keep its whole storage alive.
    return _stored_or_formula(like, Constant(derived_name(recipe, sources), dense))


def _stored_or_formula(like: Node, constant: Constant) -> Node:
    ledger = _ledger.get(Ledger())
    if constant.name not in ledger.kept and (formula := _formula(like, constant.tensor)):
        return formula
    ledger.stored.add(constant.name)
    return like.derive(constant)


def store_weight(like: Node, matrix: torch.Tensor, recipe: str, sources: Sequence[Node]) -> Node:
    """The right operand `[..., K, N]` of a matmul, stored with K fastest, as tensor cores read it."""
    *batch, depth, width = range(matrix.ndim)
    return like.derive(Permute((*batch, width, depth)), store(like, matrix.mT, recipe, sources))


def supersede(old: Node, new: Node) -> Node:
    """Returns `new`, which has the value of `old`, and notes how it gives back the constant behind `old`.

    A program can then drop that constant, and still make its weights again when some of them change.
    """
    node, value = old, new
    while node.inputs:
        op, (source, *others) = node.op, node.inputs
        if isinstance(op, Reshape | Expand) and source.type.numel == node.type.numel:
            op = Reshape(source.type.shape)
        elif isinstance(op, Permute):
            op = Permute(inverse_order(op.order))
        elif isinstance(op, Bitcast) or (isinstance(op, Cast) and is_widening(source.type.dtype, op.dtype)):
            op = type(op)(source.type.dtype)
        elif op != Pointwise("bitwise_xor") or number(others[0]) is None:
            return new
        node, value = source, value.derive(op, value, *others)
    if isinstance(node.op, Constant):
        _ledger.get(Ledger()).successors.setdefault(node.op, value)
    return new


def derived_name(recipe: str, sources: Sequence[Node]) -> str:
    """The name of the first weight among the sources, for people, and then the digest."""
    stack = list(sources)
    while stack:
        if missing := [operand for operand in stack[-1].inputs if operand not in _names]:
            stack += missing
        elif (node := stack.pop()) not in _names:
            _names[node] = (
                node.op.name if isinstance(node.op, Constant) else _name(repr(node.op), node.inputs)
            )
    return _name(recipe, sources)


def _name(recipe: str, sources: Sequence[Node]) -> str:
    names = [_names[each] for each in sources]
    stem = next(filter(None, (name.partition("~")[0] for name in names)), "")
    return f"{stem}~{hashlib.sha256(repr((recipe, names)).encode()).hexdigest()[:16]}"


def uniform_value(tensor: torch.Tensor) -> float | None:
    """The value of every element, if they all have the same bits."""
    flat = tensor.contiguous().view(-1)
    bits = flat.view(_BITS[flat.itemsize]) if len(flat) else None
    if bits is None or (bits[:64] != bits[0]).any() or (bits != bits[0]).any():
        return None
    return flat[0].item()


def _formula(like: Node, tensor: torch.Tensor) -> Node | None:
    """`tensor` without storage, if it is uniform or counts up."""
    result = TensorType(tuple(tensor.shape), tensor.dtype)
    if (value := uniform_value(tensor) if tensor.numel() else 0) is not None:
        return filled(like, value, result)
    flat = tensor.view(-1)
    if tensor.dtype not in (torch.int32, torch.int64) or (flat.long().diff() != 1).any():
        return None
    counted = like.derive(Iota(len(flat)))
    counted = like.derive(Pointwise("add"), counted, filled(counted, int(flat[0])))
    return like.derive(Reshape(result.shape), like.derive(Cast(tensor.dtype), counted))


def trace(node: Node, index: Index) -> tuple[Node, Index]:
    """Where the element at `index` comes from, behind views and casts that keep its value."""
    for _ in range(MAX_VIEWS):
        if isinstance(node.op, View):
            index = node.op.source_index(index, node.inputs[0].type.shape)
        elif not (isinstance(node.op, Cast) and is_widening(node.inputs[0].type.dtype, node.op.dtype)):
            break
        node = node.inputs[0]
    return node, index


def read(node: Node, index: Index, loops: Index) -> torch.Tensor | None:
    """The elements of a constant at `index`, with an axis for each of `loops`.

    An axis that `index` does not depend on has size 1.
    """
    source, index = trace(node, index)
    if (value := number(source)) is not None:
        return torch.full([1] * len(loops), value, dtype=node.type.dtype)
    used = variables_of(Var, *index)
    if not isinstance(source.op, Constant) or variables_of(Symbol, *index, *(var.extent for var in used)):
        return None
    if not set(used) <= set(loops):
        return None
    shape = static([var.extent if isinstance(var, Var) and var in used else 1 for var in loops])
    grids = {
        var.name: torch.arange(var.extent).view(-1, *[1] * loops[::-1].index(var))  # type: ignore[arg-type]
        for var in used
    }
    return source.op.tensor[tuple(evaluate(i, grids) for i in index)].expand(shape).to(node.type.dtype)


def read_all(node: Node) -> torch.Tensor | None:
    loops = loop_index(node.type.shape)
    return read(node, loops, loops)


def private_weight(graph: Graph, node: Node) -> bool:
    """Whether `node` is a view of a constant that nothing else reads, so that replacing it adds no memory."""
    size = node.type.numel
    for _ in range(MAX_VIEWS):
        if not isinstance(node.op, View) or variables_of(Symbol, *node.type.shape):
            break
        node = node.inputs[0]
        if sole_user(graph, node) is None:
            return False
    return isinstance(node.op, Constant) and size == node.type.numel


def weight_of(node: Node) -> torch.Tensor:
    """The value of a `private_weight`."""
    return node.op.evaluate(*map(weight_of, node.inputs))
