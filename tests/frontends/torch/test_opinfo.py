"""torch's own samples of its ops, with static and with dynamic sizes. Each is right, or is refused.

`OPINFO_SAMPLES=50 OPINFO_DTYPE=int64` tries every op on more samples, or another dtype. A few then differ by
rounding alone: long sums in `conv_transpose3d`, and eager torch's batch norm of a single element. Integers
have ties, which `topk` and `kthvalue` may order otherwise than torch.
"""

import os
import warnings
from pathlib import Path

import pytest
import torch

from tests.frontends.torch import opinfo

pytestmark = pytest.mark.long

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 0))
DTYPE = getattr(torch, os.environ.get("OPINFO_DTYPE", "float32"))
PARTS = 8

# Samples change between torch's releases, so the lists of refusals are exact only for this one.
IS_LISTED = torch.__version__.startswith("2.13.") and not SAMPLES and torch.float32 == DTYPE
UNLISTED_SHARE = 0.1


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    return opinfo.all_ops()


def listed(file):
    return set(Path(__file__).with_name(file).read_text().split())


def check_ops(names, refusals_of, expected):
    refused, wrong = {}, {}
    for name in names:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            try:
                if errors := refusals_of(name):
                    refused[name] = errors[0]
            except Exception as error:
                wrong[name] = f"{type(error).__name__}: {error}"
    assert not wrong, "\n\n".join(f"{name}: {problem}" for name, problem in wrong.items())
    unlisted = [f"{name}: {error}" for name, error in refused.items() if name not in expected]
    assert len(unlisted) <= (0 if IS_LISTED else UNLISTED_SHARE * len(names)), "\n\n".join(unlisted)
    if IS_LISTED:
        assert set(refused) == expected.intersection(names)


@pytest.mark.parametrize("part", range(PARTS))
def test_static_sizes(device, op_db, part):
    def refusals_of(name):
        count = SAMPLES or (1 if opinfo.is_elementwise(op_db[name]) else 4)
        return opinfo.refusals(
            opinfo.compare_static, op_db[name], opinfo.samples_of(op_db[name], count, DTYPE), device
        )

    check_ops(sorted(op_db)[part::PARTS], refusals_of, listed("opinfo_refusals.txt"))


@pytest.mark.parametrize("part", range(PARTS))
def test_dynamic_sizes(device, op_db, part):
    """An op is refused if it does not compile, or if the executor does not serve the other sizes."""

    def refusals_of(name):
        samples = opinfo.samples_of(op_db[name], SAMPLES or 1, DTYPE, smallest=2)
        return opinfo.refusals(
            opinfo.compare_dynamic, op_db[name], samples, device, (2, -1) if SAMPLES else (2,)
        )

    names = sorted(op_db.keys() - listed("opinfo_refusals.txt"))
    if not SAMPLES:  # By default, all the layers and a third of the other ops that have axes of their own.
        names = [name for name in names if not opinfo.is_elementwise(op_db[name])]
        names = [name for at, name in enumerate(names) if name.startswith("nn.") or at % 3 == 0]
    check_ops(names[part::PARTS], refusals_of, listed("opinfo_dynamic_refusals.txt"))
