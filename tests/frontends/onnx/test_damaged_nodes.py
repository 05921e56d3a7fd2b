"""Every op, with one thing wrong in its node, gives a graph or a refusal. It never trips the importer."""

import contextlib
import random

import pytest

import tritonexec as tx
from tests.damage import unless_refused
from tests.frontends.onnx import test_fused
from tests.frontends.onnx.models import onnx, parse
from tests.frontends.onnx.test_conformance import all_cases, has_supported_types, load
from tritonexec.frontends.onnx import from_onnx, importer, lowering

NUMBERS = [0, 1, -1, 2, 7, -9]


def single_nodes():
    """Up to three models of each op, with small integer inputs as initializers, as real files have them."""
    models = {name: make()[0] for name, make in test_fused.CASES.items()}
    for position, case in enumerate(all_cases()):
        model, data_sets = load(case)
        key = model.graph.node[0].op_type, position % 3
        if len(model.graph.node) == 1 and key not in models and has_supported_types(model):
            models[key] = model = onnx.ModelProto.FromString(model.SerializeToString())
            for declared, value in zip(model.graph.input, next(iter(data_sets))[0]):
                if getattr(value, "size", 9) < 9 and value.ndim < 2 and value.dtype == "int64":
                    model.graph.initializer.append(onnx.numpy_helper.from_array(value, declared.name))
    return list(models.values())


def damaged(model, rng):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph, node = model.graph, model.graph.node[0]
    part = rng.choice([node, *node.attribute, *graph.initializer, *graph.input, *graph.input])
    if part is node and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(["", *node.input])
    elif isinstance(part, onnx.AttributeProto):
        part.i, part.f, part.s = rng.choice(NUMBERS), rng.choice(NUMBERS), b"x"
        part.ints[:] = changed(part.ints, rng)
    elif isinstance(part, onnx.TensorProto):
        values = changed(onnx.numpy_helper.to_array(part).flatten().tolist(), rng)
        part.CopyFrom(onnx.helper.make_tensor(part.name, part.data_type, [len(values)], values))
    elif part is not node and rng.random() < 0.2:
        part.type.tensor_type.elem_type = rng.choice([1, 7, 9])
    elif part is not node:
        sizes = changed([each.dim_value for each in part.type.tensor_type.shape.dim], rng)
        part.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(part.type.tensor_type.elem_type, [*map(abs, sizes)])
        )
    return model


def changed(numbers, rng):
    numbers, at, new = list(numbers), rng.randrange(len(numbers) + 1), [rng.choice(NUMBERS)]
    return rng.choice(
        [[], numbers[1:], numbers[:at] + new + numbers[at:], numbers[:at] + new + numbers[at + 1 :]]
    )


@pytest.mark.long
def test_damaged_nodes_give_a_graph_or_a_refusal():
    rng, models = random.Random(0), single_nodes()
    graphs = [unless_refused(from_onnx, damaged(model, rng)) for model in models for _ in range(6)]
    assert len(models) < graphs.count(None) < 5 * len(models)


@pytest.mark.long
def test_no_check_finds_fault_with_a_valid_node(monkeypatch):
    """Otherwise a fault of ours in that op would be blamed on the file."""
    complaints = set()

    def check_always(check):
        try:
            check()
        except tx.GraphError as error:
            complaints.add(f"{model.graph.node[0].op_type}: {error}")
        return contextlib.nullcontext()

    monkeypatch.setattr(importer, "diagnosed", check_always)
    for model in single_nodes():
        with contextlib.suppress(tx.UnsupportedError):
            from_onnx(model)
    assert not complaints, "\n".join(sorted(complaints))


@pytest.mark.parametrize("kind", [AssertionError, AttributeError, IndexError, TypeError, ValueError])
@pytest.mark.parametrize("op", ["Relu", "com.microsoft.Gelu"])
def test_a_fault_of_ours_is_not_blamed_on_the_file(kind, op, monkeypatch, tmp_path):
    def lower(x):
        raise kind("a fault")

    monkeypatch.setitem(lowering.LOWERINGS, op, lowering.Lowering(lower))
    onnx.save(parse(f"(float[3] x) => (float[3] y) {{ y = {op}(x) }}"), tmp_path / "model.onnx")
    with pytest.raises(tx.Error, match="fault in tritonexec") as caught:
        tx.load_graph(tmp_path / "model.onnx")
    assert not isinstance(caught.value, tx.GraphError) and isinstance(caught.value.__cause__, kind)
