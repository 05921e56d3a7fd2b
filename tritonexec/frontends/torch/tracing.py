"""Exports a function or a module as a flat function of tensors, and explains what goes wrong."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import nn
from torch.export import Dim
from torch.fx.experimental import symbolic_shapes

from tritonexec.errors import Error, GraphError, UnsupportedError
from tritonexec.frontends.torch.arguments import Arguments, Axes, stand_in
from tritonexec.frontends.torch.blind_spots import watched
from tritonexec.frontends.torch.definitions import lstm, max_pool1d
from tritonexec.frontends.torch.dynamic_shapes import given_names, is_data_dependent, shape_env_of
from tritonexec.frontends.torch.exported import EXPORT_LOCK, Exported, user_inputs
from tritonexec.frontends.torch.formulas import of_sympy
from tritonexec.frontends.torch.owners import Owners, Snapshot, identity
from tritonexec.ir.signature import CallSignature
from tritonexec.ir.symbolic.guards import Formula
from tritonexec.ir.trees import TreeSpec

OWN_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
_LAYERS_FOLDER = os.path.dirname(nn.__file__) + os.sep
_LIBRARY_FOLDERS = (*OWN_FOLDERS, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


class _Flat(nn.Module):
    """Hides the source's signature and classes from torch.export, which then sees only tensors."""

    def __init__(self, run: Callable[..., Any], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.run = run
        for position, module in enumerate(modules):
            self.add_module(f"owner{position}", module)

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


class _Call:
    """One call of the source, with what was seen of it."""

    def __init__(self, source: Callable[..., Any], arguments: Arguments, owners: Owners) -> None:
        self.source, self.arguments, self.owners = source, arguments, owners
        self.forgotten: list[str] = []
        self.listed: set[Hashable] = set()

    def __call__(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        leaves, count = iter(tensors), self.arguments.positional
        values = {name: tree.build(leaves) for name, tree in self.arguments.parameters}
        before = {name: _fingerprint(value) for name, value in values.items()}
        items, snapshot = list(values.items()), Snapshot(self.owners)
        with watched(self.listed):
            result = self.source(*(value for _, value in items[:count]), **dict(items[count:]))
        for name, value in items:
            if before[name] and _fingerprint(value) != before[name]:
                raise UnsupportedError(
                    f"the source puts other tensors into its argument {name!r}, which a compiled graph "
                    "cannot do: write into the tensors that are there, or return the new ones"
                )
        results: list[Any] = []
        self.result = TreeSpec.of(result, results)
        for name, old, new in list(snapshot.assignments()):
            if not torch.is_tensor(old):
                self.forgotten.append(name)
            elif not isinstance(old, nn.Parameter):  # Recurrent layers keep a second list of theirs.
                results += [old, new]
        snapshot.restore()
        _forget_stride_guards(tensors)
        return tuple(results)


def _fingerprint(value: Any) -> list[int]:
    leaves: list[Any] = []
    TreeSpec.of(value, leaves)
    return list(map(id, leaves))


def trace(source: Any, example_inputs: Any, dynamic_shapes: Any) -> Exported:
    source = getattr(source, "_orig_mod", source)  # What torch.compile wrapped.
    if not callable(source) or isinstance(source, type):
        raise GraphError(f"{source!r} is not a function or an instance of a module")
    arguments = Arguments.bind(source, example_inputs)
    names, axes = arguments.names, arguments.dynamic_axes(dynamic_shapes)
    _check_examples(arguments, axes)
    if note_lines_of := getattr(torch.fx.proxy, "_register_stack_trace_anchor", None):
        note_lines_of(source)  # Otherwise only the lines of methods named `forward` are recorded.
    with EXPORT_LOCK:
        owners = Owners.of(source)
        _check_weights(owners)
        devices = _devices(owners, arguments.examples)
        tensors = tuple(map(stand_in, arguments.examples, names, devices))
        with owners.preserved() as before, _branches() as guards, _explained(names), torch.no_grad():
            call = _Call(source, arguments, owners)
            flat = _Flat(call.__call__, list(owners.modules.values()))
            shapes = (tuple(axes),) if any(axes) else None
            with (
                mock.patch.object(torch._VF, "lstm", lstm),
                mock.patch.object(torch, "max_pool1d", max_pool1d),
            ):
                program = torch.export.export(flat, tensors, dynamic_shapes=shapes, strict=False)
    if call.forgotten:
        warnings.warn(
            f"the source stores tensors in {', '.join(call.forgotten[:3])}, which the compiled graph forgets "
            "after each call. To keep one as state, make it a buffer that has its shape from the start",
            stacklevel=2,
        )
    return Exported(
        program,
        CallSignature(arguments.parameters, call.result, tuple(guards)),
        given_names([node.meta["val"] for node in user_inputs(program)], axes),
        {identity(x): name for name, x in reversed(owners.tensors.items()) if x.layout == torch.strided},
        {f"owner{position}": name for position, name in enumerate(owners.modules)},
        before.held_twice(),
        frozenset(call.listed),
    )


def _check_examples(arguments: Arguments, axes: Sequence[Axes]) -> None:
    for name, example, dynamic in zip(arguments.names, arguments.examples, axes):
        for axis, dim in dynamic.items():
            if (size := example.shape[axis]) < 2:
                problem = (
                    f"axis {axis} of {name!r} has size {size} in the example, and torch.export fixes any "
                    "size of 0 or 1. Give an example of size 2 or more; the result then serves size 1 too"
                )
                if isinstance(dim, Dim) or dim.type != Dim.AUTO.type:
                    raise GraphError(problem)
                warnings.warn(f"a dimension will not be dynamic: {problem}", stacklevel=2)


def _check_weights(owners: Owners) -> None:
    for name, tensor in owners.tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise GraphError(f"{name!r} is a lazy parameter with no shape yet: run the module once first")


def _devices(owners: Owners, examples: Sequence[Any]) -> list[torch.device]:
    """Where each example must seem to be for the source to run: with the weights, or all together."""
    own = [getattr(each, "device", None) for each in examples]
    weights = [x.device for x in owners.tensors.values() if x.ndim]
    given = [each for each in own if isinstance(each, torch.device) and each.type not in ("cpu", "meta")]
    usual = next(itertools.chain(weights, given), torch.device("cpu"))
    return [each if isinstance(each, torch.device) and each in weights else usual for each in own]


@contextlib.contextmanager
def _branches() -> Iterator[list[Formula]]:
    """Collects the tests of sizes that the user's own code branches on.

    Torch assumes that a dynamic size is at least 2, so it settles `if n == 1` with no guard, and then
    accepts 1 all the same. Libraries that support export are written for that; other code may not be.
    """
    guards: list[Formula] = []
    decide = torch.SymBool.__bool__

    def recording(condition: torch.SymBool) -> bool:
        outcome = decide(condition)
        frame = sys._getframe(1)
        if frame.f_code is torch.SymInt.__bool__.__code__:  # As in `if n % 4`.
            frame = sys._getframe(2)
        file = frame.f_code.co_filename
        if file.startswith(OWN_FOLDERS) and not file.startswith(_LAYERS_FOLDER):
            return outcome
        expression = condition.node.expr
        if expression.free_symbols and not is_data_dependent(expression):
            held = expression if outcome else ~expression
            if not file.startswith(_LIBRARY_FOLDERS) or _rules_out_a_size(held):
                guards.append(of_sympy(held))
        return outcome

    # Torch looks at the first frame outside these files to tell an `assert` on data from a branch on it.
    skipped = symbolic_shapes.uninteresting_files() | {__file__}
    with (
        mock.patch.object(torch.SymBool, "__bool__", recording),
        mock.patch.object(symbolic_shapes, "uninteresting_files", lambda: skipped),
    ):
        yield guards


def _rules_out_a_size(test: Any) -> bool:
    """Whether `test` is like `n != 64` or `n - 1 != 1`, and not one that torch takes for granted."""
    if not isinstance(test, sympy.Ne):
        return False
    return not any(a.is_Symbol and b in (0, 1) for a, b in itertools.permutations(test.args))


def _forget_stride_guards(tensors: Sequence[torch.Tensor]) -> None:
    """Torch rules out the sizes at which a tensor would have other strides: `table[:n, :n]` at its full size.

    A graph's values have no strides, and `_branches` has noted what the source itself rules out.
    """
    if shape_env := shape_env_of(tensors):
        shape_env.guards[:] = [each for each in shape_env.guards if not isinstance(each.expr, sympy.Ne)]


@contextlib.contextmanager
def _explained(names: Sequence[str]) -> Iterator[None]:
    """Turns torch.export's failures into errors that speak of the user's inputs and code."""
    chatter = io.StringIO()  # On a failure, torch prints all that it has traced.
    try:
        with contextlib.redirect_stderr(chatter):
            yield
        if chatter.getvalue():
            print(chatter.getvalue(), end="", file=sys.stderr)
    except (Error, MemoryError):
        raise
    except Exception as error:
        text = re.split(r"\n+(?:For more information|The error above occurred)", str(error))[0].strip()
        text = re.sub(r"(?:L|inputs)\['tensors'\]\[(\d+)\]", lambda found: names[int(found[1])], text)
        text = re.sub(r"For more information, run with \S+", "", text)
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [
            f for f in frames if not f.filename.startswith(OWN_FOLDERS) and "contextlib" not in f.filename
        ]
        where = f"\n  at {theirs[-1].filename}:{theirs[-1].lineno}: {theirs[-1].line}" if theirs else ""
        if re.search("DataDependent|DynamicOutputShape", type(error).__name__):
            raise UnsupportedError(
                "the source takes a branch or a shape from the values in a tensor, which a compiled graph "
                f"cannot do; use torch.where or torch.cond{where}"
            ) from error
        if "Constraints violated" in text or "ConstraintViolation" in type(error).__name__:
            raise GraphError(f"the source does not hold for all of dynamic_shapes. {text}") from error
        raise GraphError(
            f"torch.export cannot trace the source: {type(error).__name__}: {text}{where}"
        ) from error
