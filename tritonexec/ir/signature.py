"""How a torch source is called: its parameters, the nesting of its results, and the sizes it accepts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tritonexec.errors import BindingError, GraphError
from tritonexec.ir.symbolic import guards
from tritonexec.ir.trees import TreeSpec, is_array


@dataclass(frozen=True)
class CallSignature:
    """The graph's inputs are the leaves of `parameters`, and its outputs those of `result`, in order."""

    parameters: tuple[tuple[str, TreeSpec], ...]
    result: TreeSpec
    guards: tuple[guards.Formula, ...] = ()

    @cached_property
    def is_flat(self) -> bool:
        """Whether every parameter is one tensor, so that positional arguments need no flattening."""
        return all(tree.kind == "tensor" for _, tree in self.parameters)

    @cached_property
    def input_count(self) -> int:
        return sum(1 for _, tree in self.parameters for _ in tree.paths())

    @cached_property
    def output_count(self) -> int:
        return sum(1 for _ in self.result.paths())

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The graph's inputs in order. A parameter that holds no tensor may be left out."""
        if not kwargs and len(args) == self.input_count and (self.is_flat or all(map(is_array, args))):
            return list(args)
        names = [name for name, _ in self.parameters]
        if len(args) > len(names):
            raise BindingError(f"expected at most {len(names)} arguments, {names}, got {len(args)}")
        given = dict(zip(names, args))
        for name, value in kwargs.items():
            if name not in names:
                raise BindingError(f"there is no argument {name!r}; the example inputs were {names}")
            if name in given:
                raise BindingError(f"the argument {name!r} was given both by position and by name")
            given[name] = value
        leaves: list[Any] = []
        for name, tree in self.parameters:
            if name in given:
                tree.match(given[name], name, leaves)
            elif next(tree.paths(), None) is not None:
                raise BindingError(f"the argument {name!r} is missing; expected {names}")
        return leaves

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The graph's outputs, in the structure that the source returns."""
        if self.result.kind == "tensor":
            return outputs[0]
        return tuple(outputs) if self._returns_plain_tuple else self.result.build(iter(outputs))

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Refuses sizes that are in range, but at which the source would have given another trace."""
        for guard in self.guards:
            if not guards.holds(guard, sizes):
                found = guards.spell_sizes(guard, sizes)
                raise BindingError(f"the traced graph holds only where {guards.spell(guard)}, got {found}")

    def to_json(self) -> dict[str, Any]:
        return {
            "parameters": [[name, tree.to_json()] for name, tree in self.parameters],
            "result": self.result.to_json(),
            "guards": [guards.to_json(guard) for guard in self.guards],
        }

    @staticmethod
    def from_json(data: Any) -> CallSignature:
        try:
            return CallSignature(
                tuple((str(name), TreeSpec.from_json(tree)) for name, tree in data["parameters"]),
                TreeSpec.from_json(data["result"]),
                tuple(guards.from_json(guard) for guard in data["guards"]),
            )
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise GraphError(f"the call signature is malformed: {error!r}") from None

    @cached_property
    def _returns_plain_tuple(self) -> bool:
        result = self.result
        is_tuple = result.kind == "tuple" and not result.class_name
        return is_tuple and all(child.kind == "tensor" for child in result.children)
