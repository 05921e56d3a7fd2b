"""Exports a function or a module as a flat function of tensors, and explains what goes wrong."""

from __future__ import annotations

import builtins
import contextlib
import gc
import itertools
import re
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from tritonexec.errors import Error, GraphError, UnsupportedError
from tritonexec.frontends.torch import disguise, overrides, replay, size_tests
from tritonexec.frontends.torch.arguments import Arguments, Axes, Variation, distinct
from tritonexec.frontends.torch.blind_spots import TORCH_FOLDER, watched
from tritonexec.frontends.torch.dynamic_shapes import given_names
from tritonexec.frontends.torch.exported import Exported, user_inputs
from tritonexec.frontends.torch.layouts import layout_error, layout_of
from tritonexec.frontends.torch.owners import Owners, has_identity, identity
from tritonexec.frontends.torch.side_effects import Outcome, Verdict, second_call
from tritonexec.frontends.torch.size_arithmetic import python_arithmetic
from tritonexec.frontends.torch.size_tests import SizeTests, blaming
from tritonexec.frontends.torch.snapshot import Snapshot
from tritonexec.ir.signature import CallSignature
from tritonexec.ir.trees import TreeSpec
from tritonexec.utils import compat
from tritonexec.utils.reporting import PACKAGE_FOLDER, warn

OWN_FOLDERS = (TORCH_FOLDER, PACKAGE_FOLDER)

Tensors = Sequence[torch.Tensor]


def trace(
    source: Any, example_inputs: Any, dynamic_shapes: Any, variation: Variation | None = None
) -> Exported:
    source = compat.uncompiled(source)
    if not callable(source) or isinstance(source, type):
        raise GraphError(f"expected a function or an instance of a module, got {source!r}")
    arguments = Arguments.bind(source, example_inputs, variation)
    axes = arguments.dynamic_axes(dynamic_shapes)
    if not arguments.variation.is_trial:
        _check_examples(arguments, axes)
    compat.record_lines_of(source)
    owners = Owners.of(source)
    _check_weights(owners)
    with compat.confined_export(owners.modules.values()) as backends_off:
        tracer = _Tracer(source, arguments, axes, owners, overrides.Overrides(backends_off))
        with blaming(tracer.size_tests.fixed):
            program, outcome = tracer.trace()
        verdict = tracer.judge(outcome)
    if not arguments.variation.is_trial:
        verdict.report()
        # The user's own variables show one call, however many traces it took to judge the source.
        for repeat in outcome.outside_effects:
            repeat()
    return Exported(
        program,
        CallSignature(arguments.parameters, outcome.tree, tracer.size_tests.guards()),
        given_names([node.meta["val"] for node in user_inputs(program)], axes),
        _tensor_names(owners, tracer.before),
        {f"owner{position}": name for position, name in enumerate(owners.modules)},
        tracer.before.held_twice(),
        frozenset(tracer.overrides.read_by_tolist),
        owners.by_every_name(),
        other_shapes=tuple(tracer.size_tests.other_shapes),
        fixed_sizes=tracer.size_tests.fixed,
    )


class _Flat(nn.Module):
    """Hides the source's signature and classes from torch.export, which then sees only tensors."""

    def __init__(self, run: Callable[[Tensors], Any], modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.run = run
        for position, module in enumerate(modules):
            self.add_module(f"owner{position}", module)

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.run(tensors)


class _Abandoned(BaseException):
    """Leaves an export whose graph is not needed."""


class _Tracer:
    """Traces one source, and leaves it as it was."""

    def __init__(
        self,
        source: Any,
        arguments: Arguments,
        axes: Sequence[Axes],
        owners: Owners,
        mode: overrides.Overrides,
    ) -> None:
        self.source, self.arguments, self.axes, self.owners = source, arguments, axes, owners
        self.overrides, self.size_tests = mode, SizeTests(axes)
        self.before = self._snapshot({})

    def trace(self) -> tuple[ExportedProgram, Outcome]:
        """The program returns the source's results, and then the old and new tensor of each assignment."""
        outcomes = []

        def run(tensors: Tensors) -> tuple[Any, ...]:
            def call(mode: contextlib.AbstractContextManager[Any]) -> Outcome:
                with contextlib.ExitStack() as undo, watched():
                    return self._call(tensors, undo, mode)

            outcomes.append(outcome := self.size_tests.run(call, tensors))
            assignments = [(change.old, change.new) for change in outcome.changes if change.is_assignment]
            return (*outcome.results, *itertools.chain(*assignments))

        return self._export(run), outcomes[-1]

    def judge(self, outcome: Outcome) -> Verdict:
        if not outcome.lost or not all(change.is_undone for change in outcome.lost):
            return Verdict(values=[change.name for change in outcome.lost])
        verdicts = []

        def run(tensors: Tensors) -> None:
            with contextlib.ExitStack() as undo, watched():
                verdicts.append(
                    second_call(lambda inputs: self._call(inputs, undo, contextlib.nullcontext()), tensors)
                )
            raise _Abandoned

        with contextlib.suppress(_Abandoned):
            self._export(run)
        return verdicts[-1]

    def _export(self, run: Callable[[Tensors], Any]) -> ExportedProgram:
        names, examples = self.arguments.names, self.arguments.examples
        tensors = compat.seemingly_on(_devices(self.owners, examples), self.arguments.stand_ins())
        flat = _Flat(run, list(self.owners.modules.values()))
        shapes = (tuple(self.axes),) if any(self.axes) else None
        with (
            _preserved(self.before),
            _explained(names),
            compat.skip_frames_in(overrides.__file__, replay.__file__, size_tests.__file__),
            torch.no_grad(),
            disguise.ops_as_on_host(),
        ):
            return torch.export.export(flat, tensors, dynamic_shapes=shapes, strict=False)

    def _call(
        self, tensors: Tensors, undo: contextlib.ExitStack, mode: contextlib.AbstractContextManager[Any]
    ) -> Outcome:
        """Calls the source. Its changes stay until `undo` is closed."""
        values, count = self.arguments.values(tensors), self.arguments.positional
        held, layouts = (
            {name: _tensor_ids(value) for name, value in values.items()},
            list(map(layout_of, tensors)),
        )
        items, snapshot = list(values.items()), self._snapshot(values)
        with compat.watch_threads() as is_only_thread, python_arithmetic(), self.overrides, mode:
            undo.callback(lambda: snapshot.restore(is_only_thread()))
            result = self.source(*(value for _, value in items[:count]), **dict(items[count:]))
        for name, value in items:
            if held[name] and _tensor_ids(value) != held[name]:
                raise UnsupportedError(
                    f"the source puts other tensors into its argument {name!r}, which a compiled graph "
                    "cannot do: write into the tensors that are there, or return the new ones"
                )
        for name, tensor, layout in zip(self.arguments.names, tensors, layouts):
            if layout_of(tensor) != layout:
                raise layout_error(repr(name))
        results: list[Any] = []
        tree, inputs = TreeSpec.of(result, results), set(map(id, tensors))
        _refuse_hidden_tensors(tree)
        reached = [x for _, x in snapshot.tensors if x.layout == torch.strided and id(x) not in inputs]
        effects = snapshot.outside_effects() if is_only_thread() else []
        return Outcome(tree, results, snapshot.changes(is_only_thread()), reached, effects)

    def _snapshot(self, arguments: dict[str, Any]) -> Snapshot:
        return Snapshot([*self.owners.modules.items(), *arguments.items()], [("", self.source)])


def _refuse_hidden_tensors(tree: TreeSpec) -> None:
    """A result that cannot be taken apart is returned as it is, so it must hold no tensor of the trace."""
    for child in tree.children:
        _refuse_hidden_tensors(child)
    found, seen = [tree.value], {id(vars(builtins))}
    for each in found:
        if isinstance(each, compat.FakeTensor):
            raise UnsupportedError(
                f"the source returns tensors inside a {type(tree.value).__name__}, which a compiled graph "
                "cannot rebuild: return a tuple, a list, a dict or a dataclass"
            )
        if id(each) not in seen and not isinstance(each, type | ModuleType | nn.Module):
            seen |= {id(each), id(each.__globals__ if isinstance(each, FunctionType) else each)}
            found += gc.get_referents(each)


def _tensor_ids(value: Any) -> list[int]:
    leaves: list[Any] = []
    TreeSpec.of(value, leaves)
    return list(map(id, leaves))


def _tensor_names(owners: Owners, snapshot: Snapshot) -> dict[Hashable, str]:
    """By `identity`. A tensor with several names gets the first, and those from the modules come first."""
    named: dict[Hashable, str] = {}
    for name, tensor in [*owners.tensors.items(), *snapshot.tensors]:
        if has_identity(tensor):
            named.setdefault(identity(tensor), name)
    return dict(zip(named, distinct(named.values())))


@contextlib.contextmanager
def _preserved(before: Snapshot) -> Iterator[None]:
    """Undoes what export itself does: it replaces the modules' containers, and really writes to scalars."""
    real = [x for _, x in before.tensors if has_identity(x) and not x.is_meta]
    scalars = [(x, x.detach().clone()) for x in real if x.numel() == 1]
    try:
        yield
    finally:
        before.restore(is_only_thread=False)
        for tensor, value in scalars:
            if not torch.equal(tensor.data, value):
                tensor.data.copy_(value)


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
                warn(f"a dimension will not be dynamic: {problem}")


def _check_weights(owners: Owners) -> None:
    for prefix, root in owners.modules.items():
        for name, module in root.named_modules(prefix=prefix):
            if re.match(r"torch\.ao\.nn\.(intrinsic\.)?quantized\.(?!reference)", type(module).__module__):
                raise UnsupportedError(
                    f"{name or 'the module'!r} comes from torch.ao's `quantize_dynamic` or `convert`, which "
                    "pack weights for the CPU's own kernels. Compile the original model with "
                    'weights="int8", or quantise it with torchao'
                )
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
def _explained(names: Sequence[str]) -> Iterator[None]:
    """Turns torch.export's failures into errors that speak of the user's inputs and code."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        text = re.split(r"\n+(?:For more information|The error above occurred)", str(error))[0].strip()
        text = re.sub(r"(?:L|inputs)\['tensors'\]\[(\d+)\]", lambda found: names[int(found[1])], text)
        text = re.sub(r"For more information, run with \S+", "", text)
        frames = traceback.extract_tb(error.__traceback__)
        users = [
            f for f in frames if not f.filename.startswith(OWN_FOLDERS) and "contextlib" not in f.filename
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
