"""torch's own samples of its ops. Each gives eager's result, or is refused with a `tx.Error`.

`OPINFO_SAMPLES=50 OPINFO_DTYPE=int64` tries more samples of each op, or another dtype. Integers have ties,
which `topk` and `kthvalue` may order otherwise than torch.
"""

import os
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree as pytree

import tritonexec as tx
from tests.frontends.torch.checks import on

pytestmark = pytest.mark.long

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 16))
DTYPE = getattr(torch, os.environ.get("OPINFO_DTYPE", "float32"))
LARGEST = 20_000
PARTS = 16

# The ops of which some sample is refused. Samples change between torch's releases.
REFUSED = Path(__file__).with_name("opinfo_refusals.txt").read_text().split()
IS_LISTED = torch.__version__.startswith("2.13.") and (16, torch.float32) == (SAMPLES, DTYPE)

# Their results are uninitialised memory or random, so only shapes and dtypes are compared.
UNDEFINED = ("empty", "new_empty", "rand", "normal", "uniform", "bernoulli", "multinomial")
UNDEFINED += ("cauchy", "exponential", "geometric", "log_normal")


@pytest.fixture(scope="module")
def op_db():
    """Imported late: it takes seconds, and the everyday suite collects this file too."""
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if not op.name.startswith("jiterator")}  # Those compile CUDA.


def samples_of(op):
    """Some of the op's samples, spread evenly. An op that has no float32 gets a dtype that it has."""
    wanted = (DTYPE, torch.int64, torch.complex64) if torch.float32 == DTYPE else (DTYPE,)
    dtype = next((each for each in wanted if each in op.supported_dtypes("cpu")), None)
    torch.manual_seed(0)
    every = [(s.input, s.args, s.kwargs) for s in op.sample_inputs("cpu", dtype)] if dtype else []
    every = [each for each in every if all(x.numel() <= LARGEST for x in tensors_in(each))]
    count = min(SAMPLES, len(every))
    return [every[(2 * at + 1) * len(every) // (2 * count)] for at in range(count)]


def tensors_in(tree):
    return [each for each in pytree.tree_leaves(tree) if torch.is_tensor(each)]


def compare(op, samples, device):
    leaves, structure = pytree.tree_flatten(samples, is_leaf=lambda each: isinstance(each, torch.Size))

    def run(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(each) else each for each in leaves]
        results = [op.op(x, *args, **kwargs) for x, args, kwargs in structure.unflatten(filled)]
        return pytree.tree_leaves(results)

    tensors = tuple(tensors_in(leaves))
    actual = tx.compile(run, tensors, device=device)(*on(device, tensors))
    expected = run(*on("cpu", tensors))
    if op.name.startswith(UNDEFINED):
        actual, expected = ([torch.zeros_like(x) for x in each] for each in (actual, expected))
    tolerance = 5e-2 if DTYPE in (torch.float16, torch.bfloat16) else 1e-4
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_device=False
    )


def is_refused(op, samples, device):
    """All samples go into one graph, and if that is refused, each into its own."""
    try:
        compare(op, samples, device)
    except (tx.UnsupportedError, tx.GraphError):
        for each in samples if len(samples) > 1 else ():
            is_refused(op, [each], device)
        return True
    return False


@pytest.mark.parametrize("part", range(PARTS))
def test_each_op_is_right_or_refused(device, op_db, part):
    names, refused, wrong = sorted(op_db)[part::PARTS], [], {}
    for name in names:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            try:
                if (samples := samples_of(op_db[name])) and is_refused(op_db[name], samples, device):
                    refused.append(name)
            except Exception as error:
                wrong[name] = f"{type(error).__name__}: {error}"
    assert not wrong, "\n\n".join(f"{name}: {problem}" for name, problem in wrong.items())
    if IS_LISTED:
        assert refused == [name for name in names if name in REFUSED]
