"""An ONNX model as the source of a family's members. Only deriving one needs the package `onnx`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tritonexec.errors import BindingError, GraphError
from tritonexec.frontends.onnx import records, require_onnx
from tritonexec.frontends.onnx.cases import Case, Undetermined
from tritonexec.frontends.onnx.model import Body, Model
from tritonexec.ir.family import MAX_VALUE_ELEMENTS, Member, Shapes, Source
from tritonexec.ir.specialise import sizes_of
from tritonexec.utils.reporting import only_our_errors

MAX_CASES = 64


@dataclass(frozen=True, eq=False)
class OnnxSource(Source):
    model: Model

    @only_our_errors("compiling")
    def __call__(self, values: Mapping[int, torch.Tensor], shapes: Shapes) -> Member:
        named = {self.model.body.inputs[position]: value for position, value in values.items()}
        try:
            return self._member(Case(sizes_of(self.model.input_types, shapes), named))
        except Undetermined as need:
            raise BindingError(
                f"input {need.inputs[0]!r} decides a shape, "
                f"so it may have at most {MAX_VALUE_ELEMENTS} elements"
            ) from None

    def members(
        self, sizes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[torch.Tensor]]
    ) -> tuple[list[Member], str | None]:
        fixed = {name: int(each[0]) for name, each in sizes.items() if len(each) == 1}
        combinations = itertools.islice(itertools.product(*values.values()), MAX_CASES + 1)
        waiting = [Case(fixed, dict(zip(values, each)), unrolls=True) for each in combinations]
        found: dict[str, Member] = {}
        missing, failure = None, None
        for count, case in enumerate(waiting):
            if count >= 2 * MAX_CASES or len(waiting) - count > MAX_CASES:
                missing = f"a program is built for at most {MAX_CASES} cases of the model's sizes and values"
                break
            try:
                member = self._member(case)
                found.setdefault(_description(member), member)
            except BindingError as error:  # Not every value goes with every size, or every side of a branch.
                failure = error
            except Undetermined as need:
                if need.branch:
                    waiting += [
                        replace(case, outcomes={**case.outcomes, need.branch: x}) for x in (True, False)
                    ]
                elif name := next((each for each in need.sizes if each in sizes), None):
                    waiting += [
                        replace(case, sizes={**case.sizes, name: int(n)})
                        for n in sizes[name][: MAX_CASES + 1]
                    ]
                else:
                    names = " and ".join(need.sizes or need.inputs)
                    missing = f"the model's structure depends on {names}: give values in `sizes` for each"
        if failure and not found and not missing:
            raise failure
        return list(found.values()), missing

    def weights(self) -> Mapping[str, torch.Tensor]:
        found: dict[str, torch.Tensor] = {}
        _with_initializers(self.model.body, found.setdefault)
        return found

    def with_weights(self, weights: Mapping[str, torch.Tensor]) -> OnnxSource:
        old = self.weights()
        body = _with_initializers(
            self.model.body, lambda name, x: weights.get(name, x) if old[name] is x else x
        )
        return OnnxSource(replace(self.model, body=body))

    def to_json(self, store: Callable[[torch.Tensor], str]) -> Any:
        return records.write_model(self.model, store)

    @staticmethod
    def from_json(data: Any, load: Callable[[str], torch.Tensor]) -> OnnxSource:
        return OnnxSource(records.read_model(data, load))

    def _member(self, case: Case) -> Member:
        require_onnx()
        from tritonexec.frontends.onnx.specialisation import most_general

        try:
            return most_general(self.model, case)
        except GraphError as error:
            raise BindingError(f"the model cannot take these inputs: {error}") from error


def _description(member: Member) -> str:
    """Equal for members that take the same calls."""
    sizes = [(each.name, each.lo, each.hi) for each in member.symbols]
    return f"{[node.type for node in member.inputs]} {sizes} {[node.op for node in member.premise.nodes]}"


def _with_initializers(body: Body, change: Callable[[str, torch.Tensor], Any]) -> Body:
    initializers = {name: change(name, tensor) for name, tensor in body.initializers.items()}
    operators = [
        replace(
            each,
            attributes={
                key: _with_initializers(x, change) if isinstance(x, Body) else x
                for key, x in each.attributes.items()
            },
        )
        for each in body.operators
    ]
    return replace(body, initializers=initializers, operators=tuple(operators))
