import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import tritonexec as tx
from ops import elementwise
from tritonexec.cli import main

ROOT = Path(__file__).parents[2]
X, K = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 2, 3])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    g = tx.GraphBuilder()
    x, k = g.input("x", (g.dim("n", max=20), 3)), g.input("k", (3,), torch.int32)
    with g.on("back"):
        total = (x * k).sum(1)
    g.build(scaled=x * k, total=total).save("model.json")
    np.save("x.npy", X), np.save("k.npy", K)


@pytest.fixture
def cli(capsys, device):
    """Runs a command line, and gives what it printed."""

    def run(line, status=0):
        words = line.split()
        has_device = words[0] == "build" or "--target" in words or "--device" in words
        try:
            returned = main(words if has_device else [*words, "--device", device])
        except SystemExit as stop:
            returned = stop.code
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status and printed.err else printed.out

    return run


@pytest.mark.parametrize(
    "inputs",
    [
        "-i x.npy -i k.npy",
        "-i k=k.npy -i x.npy",
        "-i named.npz",
        "-i plain.npz",
        "-i in.safetensors",
        "-i odd.npy -i k.npy",
    ],
)
def test_run_reads_every_kind_of_input_file(cli, inputs):
    np.savez("named.npz", k=K, x=X), np.savez("plain.npz", X, K)
    np.save("odd.npy", np.asfortranarray(X.astype(">f8")))
    safetensors.torch.save_file({"x": torch.tensor(X), "k": torch.tensor(K)}, "in.safetensors")
    assert "total: float32[2] = [8, 26]" in cli(f"run model.json {inputs} -o out.npz")
    np.testing.assert_array_equal(np.load("out.npz")["scaled"], X * K)


def test_random_inputs_follow_the_shapes_and_the_seed(cli):
    first, again, other = (
        json.loads(cli(f"run model.json --json {options}"))["outputs"]
        for options in ("--input-dims 7,3;3 --input-type float32;int32", "--size n=7", "--size n=7 --seed 4")
    )
    assert [each["shape"] for each in first] == [[7, 3], [7]]
    assert first == again != other


def test_json_stays_valid_with_nan(cli):
    np.save("x.npy", np.full((1, 3), np.nan))
    printed = cli("run model.json -i x.npy -i k.npy --json -o out.safetensors")
    assert json.loads(printed)["outputs"][1]["values"] == ["nan"]
    assert safetensors.torch.load_file("out.safetensors")["total"].isnan().all()


def test_explain_shows_steps_and_kernels(cli):
    text = cli("explain model.json --kernels --device cpu --devices back=cpu:1")
    assert "on cpu:1" in text and "@triton.jit" in text
    data = json.loads(cli("explain model.json --target sm_80 --size n=20 --json"))
    assert data["launches"] == len(data["steps"]) > 0
    assert all(".target sm_80" in step["ptx"] for step in data["steps"])


def test_profile_writes_the_format_that_the_name_asks_for(cli):
    assert "Duration" in cli("profile model.json")
    for name in ("p.csv", "p.trace.json", "p.html"):
        cli(f"profile model.json -o {name}")
    assert len(list(csv.DictReader(io.StringIO(Path("p.csv").read_text())))) > 0
    assert "traceEvents" in json.loads(Path("p.trace.json").read_text())
    assert "<html" in Path("p.html").read_text()


def test_check_fails_where_an_op_makes_a_nan(cli):
    assert json.loads(cli("check model.json --json"))["ok"] is True
    g = tx.GraphBuilder()
    g.build((g.input("x", (2, 3)) - 3).log().named("culprit") * 2).save("log.json")
    assert "culprit" in cli("check log.json -i x.npy", status=1)


def test_bench_takes_list_inputs_and_tuple_outputs(cli):
    class Pair(torch.nn.Module):
        def forward(self, xs):
            return xs[0] + xs[1], xs[0] * 2

    torch.export.save(torch.export.export(Pair(), ([torch.ones(2, 3), torch.ones(3)],)), "pair.pt2")
    data = json.loads(
        cli("bench pair.pt2 --input-dims 2,3;3 --input-type float32 --warmup 1 --iter 3 --json")
    )
    assert list(data["inputs"].values()) == [[2, 3], [3]] and data["iterations"] == 3
    for mode in ("resident", "with_transfers"):
        latency = data[mode]["latency_us"]
        assert 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
        assert data[mode]["calls_per_second"] > 0


def test_bench_does_not_run_a_state_off_its_end(cli):
    g = tx.GraphBuilder()
    position = g.state("position", torch.tensor([0]))
    g.update(position, position + 1)
    g.build(g.input("table", (2,)).index_select(0, position)).save("steps.json")
    assert "with transfers" in cli("bench steps.json --warmup 2 --iter 3")


def test_a_built_file_runs(cli):
    assert json.loads(cli("build model.json --size n=2:20 --json"))["plans"] == 2
    Path("model.json").unlink()
    assert "[8, 26]" in cli("run model.tx -i x.npy -i k.npy")
    assert "apply to `build`" in cli("run model.tx --precision float16", status=1)


def test_custom_ops_come_from_a_module(cli):
    g = tx.GraphBuilder()
    g.build(y=elementwise.leaky_relu(g.input("x", (2, 3)) - 1, slope=0.5)).save("custom.json")
    cli("build custom.json --custom-ops ops.elementwise")
    for source in ("custom.json", "custom.tx"):
        assert "[-0.5, 0, 1, 2, 3, 4]" in cli(f"run {source} -i x.npy --custom-ops ops.elementwise")
        assert "leaky_relu" in cli(f"run {source} -i x.npy", status=1)


def test_an_onnx_file_runs(cli):
    pytest.importorskip("onnx_ir")
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["": 18]> g (float[n, 3] x) => (float[n, 3] y) { y = Neg(x) }"""
    onnx.save(onnx.parser.parse_model(text), "neg.onnx")
    cli("run neg.onnx -i x.npy -o y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), -X)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.json", "absent.json"),
        ("run absent.tx", "absent.tx: no such file"),
        ("run model.json -i absent.npy", "absent.npy: No such file"),
        ("run model.json -i x.npy", "no file gives the inputs ['k']"),
        ("run model.json -i y=x.npy", "there is no input 'y'"),
        ("run model.json -i x=x.npy -i x=x.npy", "given twice"),
        ("run model.json -i x.npy -i k.npy -i k.npy", "3 tensors were given"),
        ("run model.json -i k.npy -i k.npy", "input 'x'"),
        ("run model.json -i x.npy -i halves.npy", "cannot hold the float64 value"),
        ("run model.json -i pickled.npy", "cannot read pickled.npy"),
        ("run model.json -i cut.npz", "cannot read cut.npz"),
        ("run model.json -i x.npy --size n=2", "files were given"),
        ("run model.json --input-dims 2,3", "gives 1 shapes"),
        ("run model.json --input-dims 99999999999,3;3", "input 'x' is float32[n, 3]"),
        ("run model.json --input-type float32", "input 'k' is int32[3]"),
        ("run model.json --input-type real", "'real' is not one of"),
        ("run model.json --size m=2", "sizes are ['n']"),
        ("run model.json --size n=21", "from 1 to 20"),
        ("run model.json -o out.npy", "has 2 outputs"),
        ("run model.json --device cuda:99", "'cuda:99' does not exist"),
        ("run model.json --devices front=cpu", "['front']"),
        ("run model.json --custom-ops absent", "cannot import the custom ops of absent"),
        ("build model.json -o model.json", "is the source"),
        ("build model.json --target volta", "volta"),
    ],
)
def test_an_error_is_one_line(cli, line, cause):
    np.save("halves.npy", K / 2), np.save("pickled.npy", np.array([{}]))
    Path("cut.npz").write_bytes(b"PK\x03\x04")
    (message,) = cli(line, status=1).splitlines()
    assert message.startswith("tritonexec: error: ") and cause in message


@pytest.mark.parametrize(
    "line", ["fly model.json", "bench model.json --iter 0", "run model.json --input-dims 1,a"]
)
def test_bad_usage_is_one_line(cli, line):
    assert len(cli(line, status=2).splitlines()) == 1


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tritonexec", "bench", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--warmup" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tritonexec.cli.parser" in imported
    assert imported.isdisjoint({"torch", "triton", "numpy"})
