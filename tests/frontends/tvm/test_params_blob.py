import random
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tritonexec as tx
from tritonexec.graph_executor import load_param_dict, save_param_dict
from tritonexec.ir.types import DTYPES, FLOAT8

BLOB = (Path(__file__).parents[2] / "fixtures" / "tvm.params").read_bytes()
PARAMS = {
    "w": torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]),
    "maß": torch.tensor([True, False]),
    "step": torch.tensor(-7),
    "half": torch.tensor([1.5], dtype=torch.bfloat16),
}
FIRST_TENSOR = BLOB.index(struct.pack("<Q", 0xDD5E40F096B4A13F))


def test_the_fixture_is_read_and_written_byte_for_byte():
    assert list(load_param_dict(BLOB)) == list(PARAMS)
    for form in (bytes, bytearray, memoryview):
        assert_close(load_param_dict(form(BLOB)), PARAMS, rtol=0, atol=0)
    assert save_param_dict(PARAMS) == BLOB


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3)])
def test_every_dtype_comes_back(shape):
    params = {str(dtype): (torch.rand(shape) * 100).to(dtype) for dtype in DTYPES if dtype not in FLOAT8}
    for name, tensor in load_param_dict(save_param_dict(params)).items():
        assert (tensor.dtype, tensor.shape) == (params[name].dtype, shape)
        assert tensor.tolist() == params[name].tolist()
    assert load_param_dict(save_param_dict({})) == {}


def test_any_layout_is_written_row_major_and_little_endian():
    w = PARAMS["w"]
    frozen = w.numpy().copy()
    frozen.flags.writeable = False
    forms = [w.T.contiguous().T, w.clone().requires_grad_(), np.asfortranarray(w.numpy()), frozen]
    for form in [*forms, w.numpy().astype(">f4"), w.flip(0).numpy()[::-1]]:
        assert save_param_dict(PARAMS | {"w": form}) == BLOB


def test_a_cut_at_any_byte_is_refused():
    for size in range(len(BLOB)):
        with pytest.raises(tx.GraphError, match="cut short"):
            load_param_dict(BLOB[:size])


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"PK", "not a TVM params blob"),
        (16, struct.pack("<Q", 2**63), "limit"),
        (24, struct.pack("<Q", 2**40), "name 0 needs 1099511627776 bytes"),
        (32, b"\xff", "not UTF-8"),
        (FIRST_TENSOR - 8, b"\x05", "4 names but 5 tensors"),
        (FIRST_TENSOR, b"\0", "tensor 'w'.*magic"),
        (FIRST_TENSOR + 24, struct.pack("<i", 10**9), "rank 1000000000"),
        (FIRST_TENSOR + 30, b"\x04", "4 lanes"),
        (FIRST_TENSOR + 32, struct.pack("<2q", -2, -3), "impossible shape"),
        (FIRST_TENSOR + 32, struct.pack("<q", 3), r"24 bytes, which does not fit float32\[3, 3\]"),
        (FIRST_TENSOR + 32, struct.pack("<3q", 2**20, 2**20, 2**42), "data of tensor 'w' needs"),
        (len(BLOB), b"\n", "1 stray bytes"),
    ],
)
def test_damage_is_explained(offset, patch, message):
    with pytest.raises(tx.GraphError, match=message):
        load_param_dict(BLOB[:offset] + patch + BLOB[offset + len(patch) :])


@pytest.mark.parametrize("params", [[], {1: torch.ones(1)}, {"w": "text"}, {"w": torch.ones(1) * 1j}])
def test_what_a_blob_cannot_hold_is_refused(params):
    with pytest.raises(tx.Error):
        save_param_dict(params)


def test_fuzzed_blobs_end_in_tensors_or_an_error():
    rng, outcomes = random.Random(0), set()
    patches = [b"\0", b"\1", b"\x20", b"\xff", b"\0" * 8, b"\xff" * 8, struct.pack("<q", 2**62), b""]
    for _ in range(5000):
        blob = bytearray(BLOB)
        for _ in range(rng.randint(1, 3)):
            at, patch = rng.randrange(len(blob)), rng.choice(patches)
            blob[at : at + (len(patch) or 8)] = patch
        try:
            assert sum(tensor.nbytes for tensor in load_param_dict(blob).values()) < len(blob)
            outcomes.add("read")
        except tx.GraphError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
