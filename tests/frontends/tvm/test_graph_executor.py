import copy
import json
import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ops
import tritonexec as tx
from graphs import zero_copy
from tests.frontends.tvm.graphs import document, node
from tritonexec import graph_executor
from tritonexec.frontends.tvm.graph_json import read_tvm_json
from tritonexec.frontends.tvm.importer import from_tvm
from tritonexec.ir.primitives.reference import evaluate

TEXT = zero_copy.GRAPH.read_text()
TRACED = {"elemwise_add": lambda a, b: a + b, "elemwise_sub": torch.sub}
A, B, C = torch.arange(4.0), torch.arange(4.0) + 1, torch.arange(4.0) - 1
RESULTS = [[1, 3, 5, 7], [2, 3, 4, 5]]


@pytest.mark.core
@pytest.mark.parametrize(("table", "launches"), [(TRACED, 1), (zero_copy.FUNCTIONS, 2)])
def test_the_zero_copy_example(device, table, launches):
    ex = graph_executor.create(TEXT, table, device)
    outputs = [torch.empty(4, device=device) for _ in range(2)]
    ex.set_input_zero_copy(A=A.to(device), B=B.to(device), C=C.to(device))
    ex.set_output_zero_copy("elemwise_add:0", outputs[0])
    ex.set_output_zero_copy("elemwise_sub", outputs[1])
    ex.run()
    assert [each.tolist() for each in outputs] == RESULTS
    assert (len(ex.plan.steps), ex.plan.arena_bytes) == (launches, 0)
    assert [ex.get_input_index(name) for name in "ABCD"] == [0, 1, 2, -1]


def test_the_script(capsys):
    zero_copy.main()
    output = capsys.readouterr().out
    assert "A + B = [1.0, 3.0, 5.0, 7.0], (A + B) - C = [2.0, 3.0, 4.0, 5.0]" in output
    assert "(A + B) - C = [12.0, 13.0, 14.0, 15.0]" in output


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [["cuda", "cpu"], ["cpu", "cuda"]])
@pytest.mark.parametrize("table", [TRACED, zero_copy.FUNCTIONS])
def test_device_index_is_a_type_whatever_the_order(devices, table):
    total, difference = graph_executor.create(TEXT, table, devices)(A, B, C)
    assert (total.device.type, difference.device.type) == ("cuda", "cpu")
    assert [total.tolist(), difference.tolist()] == RESULTS


def test_a_copy_crosses_devices_even_as_an_output():
    data = json.loads(TEXT)
    data["heads"].append([3, 0])
    ex = tx.compile(from_tvm(read_tvm_json(data), TRACED), device="cpu", devices={"device_type_2": "cpu:1"})
    assert [port.device for port in ex.program.inputs] == ["cpu:1", "cpu:1", "cpu"]
    assert [port.device for port in ex.program.outputs] == ["cpu:1", "cpu", "cpu"]
    assert [each.tolist() for each in ex(A, B, C)] == [*RESULTS, RESULTS[0]]


@pytest.mark.filterwarnings("ignore:the source changes the Python state")
def test_reshapes_flattening_weights_and_several_outputs(device):
    weight, seen = torch.randn(6), []

    def scale(x):
        seen.append(x.shape)
        return x * weight

    nodes = [
        node("x", shapes=[(2, 3)]),
        node("scaled", "scale", [0], [(2, 3)], flatten=True),
        node("again", "scale", [1], [(2, 3)], flatten=True),
        node("view", "__nop", [2], [(3, 2)]),
        node("split", "split", [3], [(1, 2), (2, 2)]),
        node("lanes", "lanes", [(4, 1)], [(2, 1), (2, 1)]),
        node("positive", "positive", [(5, 1)], [(2, 1)], dtype="bool"),
    ]
    table = {
        "scale": scale,
        "split": lambda x: x.split([1, 2]),
        "lanes": ops.deinterleave,
        "positive": lambda x: ops.leaky_relu(x, slope=2.0) > 0,
    }
    ex = graph_executor.create(json.dumps(document(nodes, [(4, 0), (4, 1), 6, 0])), table, [device])
    x = torch.randn(2, 3)
    y = (x.flatten() * weight * weight).view(3, 2)
    assert_close(ex(x), (y[:1], y[1:], y[1:, 1:] > 0, x), check_device=False)
    assert seen == [(6,)]
    with pytest.raises(tx.BindingError, match="split:0"):
        ex.get_output("split")


def test_params_are_loaded_and_shared_also_after_a_run(device):
    first, second = (graph_executor.create(TEXT, zero_copy.FUNCTIONS, device) for _ in range(2))
    blob = graph_executor.save_param_dict({"B": B.numpy(), "C": C, "unused": np.zeros(3)})
    for ex in (first, second):
        ex.run(A=A, B=A, C=A)
    first.load_params(blob)
    second.share_params(first, blob)
    assert second.get_input("B").data_ptr() == first.get_input("B").data_ptr()
    for ex in (first, second):
        ex.run()
        assert [ex.get_output(at).tolist() for at in range(2)] == RESULTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "graph.json"
    path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    for source in (path, str(path), path.read_bytes()):
        assert read_tvm_json(source) == read_tvm_json(TEXT)


def test_the_older_spelling_of_attributes():
    older = TEXT.replace('"attrs": {"func_name"', '"control_deps": [], "attr": {"func_name"')
    assert read_tvm_json(older) == read_tvm_json(TEXT)


def test_missing_functions_are_listed_at_once():
    with pytest.raises(tx.UnsupportedError, match=r"(?s)'elemwise_add' \(did you mean.*'elemwise_sub'"):
        graph_executor.create(TEXT, {"elemwise_ad": torch.add}, "cpu")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, b: (a - b).double(), r"gave float64\[4\], but the graph has float32\[4\]"),
        (lambda a, b: (a - b).view(2, 2), r"gave float32\[2, 2\]"),
        (lambda a, b: (a, b), "gave 2 results"),
        (lambda a, b: a.sub_(b), "writes into a tensor"),
        (lambda a, b, out: a, "out"),
    ],
)
def test_a_function_that_does_not_fit_its_node(function, message):
    with pytest.raises(tx.GraphError, match=f"node 'elemwise_sub'.*{message}"):
        graph_executor.create(TEXT, {"elemwise_add": ops.add, "elemwise_sub": function}, "cpu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[[3, 0, 0], [4, 0, 0]]", "[[5, 0, 0], [4, 0, 0]]", "node 'elemwise_sub'.*does not come before"),
        ("[[2, 0, 0]]", "[[2, 1, 0]]", "no output 1 of node 2"),
        ("[5, 0, 0]]", "[-1, 0, 0]]", "'heads'.*no node -1"),
        ("[0, 1, 4]", "[0, 1]", "'arg_nodes' must list"),
        ("4, 5, 6]", "4, 5]", "'node_row_ptr' must be 7"),
        ("[[4], [4], ", "[[4], ", "'shape' has 5 items"),
        ("[[4], [4], ", "[[-4], [4], ", "node 'A'.*not a shape"),
        ("[[4], [4], ", f"[[{2**62}], [4], ", "node 'A'.*limit"),
        ('["float32", ', '["float32x4", ', "node 'A'.*float32x4"),
        ('"num_inputs": "1"', '"num_inputs": "2"', "'num_inputs' is '2'"),
        ('"name": "B"', '"name": "A"', "two inputs named 'A'"),
        ('"op": "tvm_op"', '"op": "conv2d"', "conv2d"),
        ('"heads"', '"tails"', "'heads' is missing"),
        ("}\n}", "}", "not valid JSON"),
    ],
)
def test_a_malformed_graph_is_explained(old, new, message):
    assert old in TEXT
    with pytest.raises(tx.GraphError, match=message):
        graph_executor.create(TEXT.replace(old, new), zero_copy.FUNCTIONS, "cpu")


@pytest.mark.parametrize(
    "arguments", [(None, {}, "cpu"), (TEXT, None, "cpu"), (TEXT, TRACED, []), (TEXT, TRACED, "opencl")]
)
def test_arguments_of_the_wrong_kind(arguments):
    with pytest.raises(tx.Error):
        graph_executor.create(*arguments)


def test_a_long_chain_is_traced_once():
    nodes = [node("x"), *(node(f"step{at}", "increment", [at]) for at in range(3000))]
    graph = from_tvm(read_tvm_json(document(nodes, [3000])), {"increment": lambda x: x + 1})
    assert evaluate(graph, [A])[0].tolist() == (A + 3000).tolist()


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        if isinstance(value, dict | list):
            yield from places(value)


def test_fuzzed_graphs_end_in_a_graph_or_an_error():
    junk = [None, True, -1, 0, 1, 3, 2**31, 2**70, 1.5, "", "1", "null", "__nop", "\ud800", [], [0], [[]], {}]
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        data = json.loads(TEXT)
        for _ in range(rng.randint(1, 3)):
            owner, key = rng.choice(list(places(data)))
            if rng.random() < 0.2:
                del owner[key]
            else:
                owner[key] = copy.deepcopy(rng.choice(junk))
        try:
            outcomes.add(type(from_tvm(read_tvm_json(json.dumps(data)), zero_copy.FUNCTIONS)))
        except tx.Error as error:
            outcomes.add(type(error))
    assert outcomes == {tx.Graph, tx.GraphError, tx.UnsupportedError}


def test_a_graph_that_was_never_compiled_gets_advice():
    nodes = [{"op": "null", "name": "x", "inputs": []}, {"op": "relu", "name": "y", "inputs": [[0, 0, 0]]}]
    with pytest.raises(tx.GraphError, match=r"not been compiled.*'relu'.*nnvm\.compiler\.build.*ONNX"):
        graph_executor.create({"nodes": nodes, "arg_nodes": [0], "heads": [[1, 0, 0]]}, {}, "cpu")
