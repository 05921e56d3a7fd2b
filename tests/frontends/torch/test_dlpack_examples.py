"""An example may be any DLPack producer that a call takes."""

import numpy as np
import pytest
import torch

import tritonexec as tx
from tritonexec.runtime import dlpack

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
    class Managed:
        def __dlpack_device__(self):
            return MANAGED, 0

        def __dlpack__(self, stream=None):
            capsule = torch.utils.dlpack.to_dlpack(x)
            dlpack._Tensor.from_address(dlpack._address_of(capsule, b"dltensor")).device[0] = MANAGED
            return capsule

    x = torch.arange(4.0).cuda()
    assert tx.compile(lambda x: x + 1, (Managed(),))(Managed()).tolist() == [1, 2, 3, 4]
