"""An example may be any DLPack producer that a call takes."""

import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.runtime.graphs import Relabelled

MANAGED = 13


def test_an_example_with_negative_strides(device):
    class Reversed:
        def __dlpack_device__(self):
            return array.__dlpack_device__()

        def __dlpack__(self, **request):
            return array.__dlpack__(**request)

    array = np.arange(6, dtype=np.float32).reshape(2, 3)[:, ::-1]
    ex = tx.compile(lambda x: x.cumsum(1), (Reversed(),), device=device)
    assert ex(torch.tensor(array.copy(), device=device)).tolist() == array.cumsum(1).tolist()


@pytest.mark.gpu
def test_an_example_in_managed_memory():
    x = Relabelled(torch.arange(4.0).cuda(), MANAGED)
    assert tx.compile(lambda x: x + 1, (x,))(x).tolist() == [1, 2, 3, 4]
