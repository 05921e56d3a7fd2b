"""Each kind of bad file or graph gets a message that names its cause."""

import random
import sys

import numpy as np
import pytest

import tritonexec as tx
from tests.damage import unless_refused
from tests.frontends.onnx.models import floats, onnx, outputs, parse
from tritonexec.frontends.onnx import from_onnx

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"


def scaling():
    model = parse("(float[32] x) => (float[32] y) { y = Mul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(floats(32), "w"))
    return model


def save_external(folder, location="weights.data"):
    """Saves the model with its weight in `weights.data`, and has it look for that at `location`."""
    folder.mkdir(exist_ok=True)
    path = folder / "model.onnx"
    onnx.save(scaling(), path, save_as_external_data=True, location="weights.data", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    next(each for each in model.graph.initializer[0].external_data if each.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_read_from_beside_the_model(tmp_path, device):
    ex = tx.compile(save_external(tmp_path), device=device)
    np.testing.assert_array_equal(outputs(ex, floats(32))[0], floats(32) ** 2)


def test_a_download_cache_of_links_is_one_folder(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert tx.load_graph(tmp_path / "snapshot" / "model.onnx").outputs[0].name == "y"


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_cannot_leave_the_folder(way, tmp_path):
    outside = tmp_path / "outside.data"
    outside.write_bytes(bytes(128))
    path = save_external(
        tmp_path / "model", {"relative": "../outside.data", "absolute": str(outside)}.get(way, way)
    )
    (tmp_path / "model" / "link").symlink_to(outside)
    with pytest.raises(tx.GraphError, match="outside the model's folder"):
        tx.load_graph(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "weights.data.*missing"), (bytes(100), "cut short"), (LFS_POINTER, "Git LFS")],
)
def test_bad_external_data(content, cause, tmp_path):
    path = save_external(tmp_path)
    (tmp_path / "weights.data").unlink()
    if content:
        (tmp_path / "weights.data").write_bytes(content)
    with pytest.raises(tx.GraphError, match=cause):
        tx.load_graph(path)


def test_a_proto_without_its_external_data_asks_for_the_path(tmp_path, device):
    with pytest.raises(tx.GraphError, match="pass the model's path"):
        tx.compile(onnx.load(save_external(tmp_path), load_external_data=False), device=device)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LFS_POINTER, "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "zip archive"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"plain words", "not an ONNX model"),
    ],
)
def test_foreign_files(content, cause, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(tx.GraphError, match=cause):
        tx.load_graph(tmp_path / "model.onnx")


def test_a_file_cut_anywhere_is_refused(tmp_path):
    model, path = scaling(), tmp_path / "model.onnx"
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(tx.GraphError, match="cut short"):
            tx.load_graph(path)


def test_damaged_files_end_in_a_graph_or_an_error(tmp_path):
    data = parse("""(float[n, 4] x) => (float[a, b] y)
        <int64[2] shape = {-1, 2}, int64[2] at = {0, 1}, float[2, 2] w = {1, 2, 3, 4}> {
        pairs = Reshape(x, shape)
        product = Gemm<transB=1, alpha=2.0>(pairs, w)
        first, second = Split<axis=1, num_outputs=2>(product)
        joined = Concat<axis=1>(second, first)
        chosen = Gather<axis=1>(joined, at)
        y = Cast<to=1>(chosen)
    }""").SerializeToString()
    rng, path, graphs = random.Random(0), tmp_path / "model.onnx", 0
    for _ in range(1500):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 2)):
            damaged[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        path.write_bytes(damaged)
        graphs += bool(unless_refused(tx.load_graph, path))
    assert graphs


def test_all_that_is_unsupported_is_listed_at_once(device):
    model = parse("""(float[3] x, string[1] text) => (float[n] a, float[3] b, float[3] c) {
        a = MaxRoiPool(x, x)
        noise = TfIdfVectorizer(x)
        b = local.Magic(noise)
        c = local.Magic(x)
    }""")
    with pytest.raises(tx.UnsupportedError) as caught:
        tx.compile(model, device=device)
    for line in (
        "MaxRoiPool, at node 'a'",
        "TfIdfVectorizer",
        "local.Magic, at node 'b', node 'c'",
        "input 'text'",
    ):
        assert line in str(caught.value)


def test_the_list_reaches_into_functions_and_subgraphs():
    function = '<domain: "local", opset_import: ["" : 18]> Noisy(x) => (y) { y = TfIdfVectorizer(x) }'
    model = parse("""(float[3] x, bool c) => (int64[1, n] y) {
        distinct = MaxRoiPool(x, x)
        chosen = If(c) <then_branch = a () => (float[3] r) { r = local.Noisy(distinct) },
                        else_branch = b () => (float[3] r) { r = local.Magic(x) }>
        y = NonZero(chosen)
    }""", functions=function)  # fmt: skip
    with pytest.raises(tx.UnsupportedError) as caught:
        from_onnx(model)
    assert all(op in str(caught.value) for op in ("MaxRoiPool", "TfIdfVectorizer", "local.Magic"))


@pytest.mark.parametrize("data", [{}, {"raw_data": bytes(7)}, {"int32_data": [0] * 32}, {"float_data": [1]}])
def test_a_weight_without_its_data_is_refused(data):
    model = scaling()
    model.graph.initializer[0].CopyFrom(onnx.TensorProto(name="w", data_type=1, dims=[32], **data))
    with pytest.raises(tx.GraphError, match="tensor 'w' does not fit its shape"):
        from_onnx(model)


BRANCHES = (
    "<then_branch = a () => (float[3] r) { r = Neg(x) }, else_branch = b () => (float[3] r) { r = Abs(x) }>"
)
BODY = "<body = step (int64 i, bool go, float[3] v) => (bool go, float[3] v) {}>"


@pytest.mark.parametrize(
    ("nodes", "error", "cause"),
    [
        (f'y = Loop("", "", x) {BODY}', tx.UnsupportedError, "limit"),
        ("y = Neg(t) t = Abs(y)", tx.GraphError, "cycle"),
        ("y = Neg(nowhere)", tx.GraphError, "'nowhere', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", tx.GraphError, "'y' is defined twice"),
        ("y = Add(x)", tx.GraphError, "Add.*1 inputs"),
        ("y = Softmax<axis=4>(x)", tx.GraphError, "Softmax.*4 is not an axis"),
        ("y = Softmax<axis=1.0>(x)", tx.GraphError, "'axis' must be of type INT"),
        ("y = Relu<slope=1>(x)", tx.GraphError, "no attribute 'slope'"),
        ("n = Shape(x) y = Add(x, n)", tx.GraphError, "float32 and int64"),
        ("d = Concat<axis=0>(x, x) y = Add(x, d)", tx.GraphError, r"'y' \(Add\).*\[3\] with \[6\]"),
        ("y = Shape(x)", tx.GraphError, "'y' is declared as"),
    ],
)  # fmt: skip
def test_bad_graphs(nodes, error, cause, device):
    with pytest.raises(error, match=cause):
        tx.compile(parse(f"(float[3] x) => (float[3] y) {{ {nodes} }}"), device=device)


@pytest.mark.parametrize(("opset", "cause"), [(6, "older than 7"), (1000, "newer")])
def test_opsets_out_of_range(opset, cause, device):
    with pytest.raises(tx.UnsupportedError, match=cause):
        tx.compile(parse("(float[3] x) => (float[3] y) { y = Add(x, x) }", opset), device=device)


def test_an_error_of_onnx_itself_names_the_node():
    if not onnx.defs.has("Pack"):
        pytest.skip("needs opset 29")
    with pytest.raises(tx.GraphError, match=r"'y' \(Unpack\).*bits"):
        from_onnx(parse("(uint8[3] x) => (uint8[] y) <int64 n = {2}> { y = Unpack<bits=0>(x, n) }", 29))


def test_a_function_that_calls_itself(device):
    function = '<domain: "local", opset_import: ["local" : 1]> Again(x) => (y) { y = local.Again(x) }'
    with pytest.raises(tx.GraphError, match="calls itself"):
        tx.compile(
            parse("(float[3] x) => (float[3] y) { y = local.Again(x) }", functions=function), device=device
        )


@pytest.mark.parametrize("package", ["onnx", "onnx_ir"])
def test_a_missing_package_says_what_to_install(package, tmp_path, monkeypatch):
    onnx.save(scaling(), tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tx.Error, match=r"pip install '\.\[onnx\]'"):
        tx.load_graph(tmp_path / "model.onnx")
