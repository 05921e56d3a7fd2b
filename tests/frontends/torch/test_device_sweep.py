"""torch's own samples of its ops and modules give the same graph from `cuda` as from the CPU.

`DEVICE_SWEEP_STRIDE=1` takes every op and module, and not only a share of them.
"""

import os
import warnings

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import tritonexec as tx
from tests.frontends.torch import opinfo
from tests.frontends.torch.checks import on
from tests.frontends.torch.test_devices import listing, moved
from tritonexec.frontends.torch import from_torch

pytestmark = [pytest.mark.long, pytest.mark.gpu]

STRIDE = int(os.environ.get("DEVICE_SWEEP_STRIDE", 2))
SAMPLES = 1
PARTS = 8

# These name or give a device, so their graphs rightly differ.
MOVES = ("to",)


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    return opinfo.all_ops()


@pytest.fixture(scope="module")
def module_db():
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_modules import module_db

    return {info.name: info for info in module_db}


def differences(make_source, tensors, device):
    """Compares the two graphs, static and with a dynamic batch. The CPU's may be a refusal."""
    batch = [{0: Dim.AUTO} if x.ndim and len(x) > 1 else {} for x in tensors]
    for kind, shapes in [("static", None), ("dynamic", batch)][: 1 + any(batch)]:
        try:
            expected = from_torch(make_source("cpu"), tensors, shapes)
        except (tx.UnsupportedError, tx.GraphError):
            continue
        try:
            graph = from_torch(make_source(device), on(device, tensors), shapes)
        except tx.Error as error:
            yield f"{kind}: {error}"
            continue
        if listing(graph) != listing(expected):
            yield f"{kind}: the graphs differ"


def compare_op(op, device):
    for x, args, kwargs in opinfo.samples_of(op, SAMPLES):

        def make_source(device, x=x, args=args, kwargs=kwargs):
            return opinfo.as_function(
                op, [(x, args, kwargs | {"device": device} if "device" in kwargs else kwargs)]
            )

        tensors = tuple(opinfo.tensors_in((x, args, kwargs)))
        yield from differences(make_source, tensors, device) if all(map(is_dense, tensors)) else ()


def compare_module(info, device):
    samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=False)
    samples = [each for each in samples if each.forward_input]
    for sample in samples[len(samples) // 2 :][:SAMPLES]:
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).eval()
        leaves, structure = pytree.tree_flatten((sample.forward_input.args, sample.forward_input.kwargs))

        def make_source(device, module=module, leaves=leaves, structure=structure):
            placed = moved(module, device)

            def source(*tensors):
                given = iter(tensors)
                args, kwargs = structure.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
                return placed(*args, **kwargs)

            return source

        if not any(map(torch.nn.parameter.is_lazy, [*module.parameters(), *module.buffers()])):
            yield from differences(make_source, tuple(opinfo.tensors_in(leaves)), device)


def is_dense(x):
    return x.layout == torch.strided


def sweep(compare, db, part, device):
    names = [name for name in sorted(db) if name not in MOVES][::STRIDE][part::PARTS]
    with warnings.catch_warnings(action="ignore"):
        found = [f"{name}, {problem}" for name in names for problem in compare(db[name], device)]
    assert names and not found, "\n".join(found)


@pytest.mark.parametrize("part", range(PARTS))
def test_each_op_gives_the_cpus_graph(device, op_db, part):
    sweep(compare_op, op_db, part, device)


@pytest.mark.parametrize("part", range(PARTS))
def test_each_module_gives_the_cpus_graph(device, module_db, part):
    sweep(compare_module, module_db, part, device)
