"""float8 and 4-bit integers in graphs and files, and exact products of bytes."""

import json
from pathlib import Path

import pytest
import torch

import tritonexec as tx
from tests.compiler.support import checked_plan, graph_of
from tests.quantisation.support import assert_near, integer_products, stored_bytes
from tritonexec.ir.types import FLOAT8

FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.core


def codes(*shape, dtype=torch.int8):
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float8_is_decoded(dtype, device):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    checked_plan(lambda x: (x.float(), x.half(), x.bfloat16()), every, device=device, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_every_float16_is_rounded_as_torch_does(dtype, device):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    # Releases of torch differ on what e4m3 makes of a number that is too large.
    expected = (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype).float()
    actual = tx.compile(graph_of(lambda x: x.to(dtype), x), device=device)(x.to(device))
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def test_float8_is_refused_in_arithmetic():
    with pytest.raises(tx.Error, match="float8"):
        graph_of(lambda x: x + x, torch.zeros(4).to(FLOAT8[0]))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
@pytest.mark.parametrize("shape", [(1, 64, 24), (40, 100, 24), (130, 128, 70)], ids=str)
def test_products_of_float8(dtype, shape, device):
    a, b = torch.randn(shape[:2]).to(dtype), torch.randn(shape[:0:-1]).to(dtype)
    graph = graph_of(lambda a, b: a.float() @ b.float().T, a, b)
    assert_near(tx.compile(graph, device=device)(a.to(device), b.to(device)), a.double() @ b.double().T, 1e-3)


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_90", "e4m3.e4m3"), ("sm_89", "e4m3.e4m3"), ("sm_80", "f16.f16")]
)
def test_float8_tensor_cores_are_used_where_they_exist(target, instruction):
    a = torch.zeros(256, 256).to(FLOAT8[0])
    *_, launch = tx.build(graph_of(lambda a, b: a.float() @ b.float().T, a, a), target=target).plan.launches
    assert instruction in launch.ptx


@pytest.mark.parametrize(
    "dtypes", [(torch.int8, torch.int8), (torch.uint8, torch.int8), (torch.uint8, torch.uint8)], ids=str
)
@pytest.mark.parametrize("shape", [(1, 96, 20), (3, 1200, 40), (70, 75, 33)], ids=str)
def test_products_of_bytes_are_exact_with_zero_points(dtypes, shape, device):
    def product(a, b, a_zero, b_zero):
        return (a.int() - a_zero.int()) @ (b.int() - b_zero.int())

    m, k, n = shape
    inputs = [codes(*sizes, dtype=dtype) for sizes, dtype in zip([(m, k), (k, n), (m, 1), (n,)], dtypes * 2)]
    checked_plan(product, *inputs, device=device)
    assert integer_products(graph_of(product, *inputs)) == [True] * (m > 1)


def narrow_graph():
    g = tx.GraphBuilder()
    nibbles = g.constant(
        (torch.arange(15 * 16) % 16 - 8).to(torch.int8).view(torch.int4).view(15, 16), "nibbles"
    )
    scales = g.constant(torch.arange(15.0).to(FLOAT8[1]), "scales")
    return g.build(g.input("x", (2, 16), FLOAT8[0]).float() @ nibbles.float().T * scales.float())


def check_narrow(ex):
    x = torch.linspace(-3, 5, 32).view(2, 16).to(FLOAT8[0])
    expected = (x.float() @ torch.arange(-8.0, 8))[:, None] * torch.arange(15.0).to(FLOAT8[1]).float()
    assert_near(ex(x), expected, 1e-6)


def test_narrow_types_go_through_json_and_saved_files(device, tmp_path):
    narrow_graph().save(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text())["version"] == 3
    ex = tx.compile(tmp_path / "graph.json", device=device)
    check_narrow(ex)
    ex.save(tmp_path / "program.tx")
    check_narrow(tx.load(tmp_path / "program.tx", device))


def test_the_fixtures_still_open(device):
    check_narrow(tx.compile(FIXTURES / "graph_v3.json", device=device))
    check_narrow(tx.load(FIXTURES / "program_v2.tx", device))


@pytest.mark.parametrize("contents", [{"values": [-8, 7, -1]}, {"base64": "eA8="}])
def test_4_bit_constants_in_json(contents, device, tmp_path):
    def compiled(**changes):
        constant = {"name": "c", "dtype": "int4", "shape": [3]} | contents | changes
        document = {"format": "tritonexec.graph", "version": 3, "constants": [constant], "outputs": ["c"]}
        (tmp_path / "graph.json").write_text(json.dumps(document))
        return tx.compile(tmp_path / "graph.json", device=device)

    assert compiled()().tolist() == [-8, 7, -1]
    with pytest.raises(tx.GraphError, match=r"from -8 to 7|bytes"):
        compiled(**({"values": [8, 0, 0]} if "values" in contents else {"shape": [5]}))


def test_a_4_bit_table_takes_half_a_byte_an_element(device):
    g, table = tx.GraphBuilder(), torch.randint(16, (500, 64), dtype=torch.uint8)
    ex = tx.compile(
        g.build(g.constant(table.view(torch.uint4))[g.input("at", (3,), torch.int64)]), device=device
    )
    assert ex(torch.tensor([4, 499, 0], device=device)).cpu().equal(table[[4, 499, 0]])
    assert stored_bytes(ex.plan) == 500 * 32
