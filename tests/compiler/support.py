import re

import torch

import tritonexec as tx


def graph_of(function, *examples):
    """Runs `function` on a builder's values, which is much quicker than exporting it."""
    g = tx.GraphBuilder()
    result = function(*(g.input(f"x{i}", tuple(x.shape), x.dtype) for i, x in enumerate(examples)))
    return g.build(*(result if isinstance(result, tuple | list) else [result]))


def checked_plan(function, *inputs, device, expected=None, **tolerances):
    """The plan of `function`, once it has matched eager torch."""
    executor = tx.compile(graph_of(function, *inputs), device=device)
    actual = executor(*(x.to(device) for x in inputs))
    expected = function(*inputs) if expected is None else expected
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)
    return executor.plan


def shaped(*shape, dtype=torch.float16):
    """An example that takes no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


def global_accesses(ptx):
    """The width in bits of each global load and store."""
    found = re.findall(r"\b(ld|st)\.global[.\w:]*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    return [(kind, int(lanes or 1) * int(bits)) for kind, lanes, bits in found]
