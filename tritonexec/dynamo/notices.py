"""The backend's warnings. Dynamo captures a function again for new shapes, which must not repeat one."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence

from torch import fx

from tritonexec.dynamo import nodes
from tritonexec.frontends.torch.walking import Problem, listing, target_name
from tritonexec.utils.reporting import warn

_PROGRAMS_BEFORE_WARNING = 4

_said: set[Hashable] = set()

# For each sequence of ops, the values that its last few programs have baked in.
_baked: dict[Hashable, deque[Mapping[str, str]]] = defaultdict(lambda: deque(maxlen=_PROGRAMS_BEFORE_WARNING))


def reset() -> None:
    _said.clear()
    _baked.clear()


def warn_of_eager_ops(problems: Sequence[Problem]) -> None:
    if new := [each for each in problems if _is_new((each.op, each.place))]:
        warn(
            f"tritonexec does not support these ops, so they run in eager torch:\n{listing(new)}\n"
            'To refuse them instead, pass options={"fallback": False}.',
        )


def warn_of_recompiles(gm: fx.GraphModule, static: Mapping[str, str]) -> None:
    """Notes a new program for `gm`, with the `static` values of its arguments by their descriptions.

    The graph's own constants count too, since Dynamo captures a graph for each value of some numbers.
    """
    calls = list(filter(nodes.is_call, gm.graph.nodes))
    constants = {
        f"an argument of {target_name(x)} at {nodes.place(x)}": repr((x.args, x.kwargs)) for x in calls
    }
    history = _baked[tuple((node.name, nodes.place(node)) for node in calls)]
    history.append({**static, **constants})
    for what in history[-1]:
        if len({each[what] for each in history if what in each}) == _PROGRAMS_BEFORE_WARNING:
            if _is_new(what):
                warn(
                    f"tritonexec compiles a new program for each value of {what}, which has to be static. "
                    "Keep it to a few values, or pass it in a tensor",
                )
            return


def _is_new(key: Hashable) -> bool:
    is_new = key not in _said
    _said.add(key)
    return is_new
