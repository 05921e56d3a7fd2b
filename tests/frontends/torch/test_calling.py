import collections
import dataclasses
import functools
import json
import types

import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.frontends.torch.checks import assert_same, check, input_names
from tritonexec.ir.signature import CallSignature
from tritonexec.ir.trees import TreeSpec

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Report:
    total: torch.Tensor
    note: str = "fine"


def blend(x, others, *, table, scale=1.0, mode="sum"):
    mixed = (x + others[0] - others[1]) * table["gain"] * scale
    return mixed.sum() if mode == "sum" else mixed


@pytest.fixture
def blended(device):
    def arguments():
        return torch.randn(3), [torch.randn(3), torch.randn(3)], {"gain": torch.randn(3)}

    x, others, table = arguments()
    example = {"table": table, "scale": 2.0, "x": x, "mode": "keep", "others": others}
    return tx.compile(blend, example, device=device), *arguments()


@pytest.mark.core
def test_arguments_go_by_position_or_by_name(blended):
    ex, x, others, table = blended
    expected = blend(x, others, table=table, scale=2.0, mode="keep")
    assert input_names(ex) == ["x", "others_0", "others_1", "table_gain"]
    assert_same(ex(x, others, table=table, scale=2.0, mode="keep"), expected)
    assert_same(ex(mode="keep", table=table, others=tuple(others), x=x, scale=2.0), expected)
    assert_same(ex(x, *others, table["gain"]), expected)


def test_a_call_that_does_not_fit_is_refused(blended):
    ex, x, others, table = blended
    for changes, message in [
        ({"scale": 3.0}, "scale was 2.0 at compile time"),
        ({"scale": 2}, "but got 2"),
        ({"scale": torch.tensor(2.0)}, "but got a tensor"),
        ({"mode": "sum"}, "mode was 'keep'"),
        ({"others": others[:1]}, "others: expected a list of 2"),
        ({"table": {"gian": x}}, r"the keys \['gain'\]"),
        ({"bias": x}, "no argument 'bias'"),
        ({"x": x}, "both by position and by name"),
    ]:
        with pytest.raises(tx.BindingError, match=message):
            ex(x, **{"others": others, "table": table, "scale": 2.0, "mode": "keep"} | changes)
    with pytest.raises(tx.BindingError, match="'table' is missing"):
        ex(x, others, scale=2.0, mode="keep")


def test_examples_give_only_their_types(device):
    x = torch.randn(4, 3, requires_grad=True)
    examples = (x.T, x.T, np.zeros((3, 4), ">f4", order="F"), torch.empty(3, 4, device="meta"))
    ex = tx.compile(
        lambda a, *rest: a.view(12) - (rest[0] * rest[1] + rest[2]).view(12), examples, device=device
    )
    a, b, c, d = torch.randn(4, 3, 4)
    assert input_names(ex) == ["a", "rest_0", "rest_1", "rest_2"]
    assert_same(ex(a, b, c, d), (a - (b * c + d)).view(12))


def test_built_ins_and_partials_are_sources(device):
    check(torch.sub, 3, 3, device=device)
    check(functools.partial(torch.nn.functional.softmax, dim=0), 3, device=device)


def nested(x):
    return {
        "pair": Pair(x.min(), [x, None]),
        "best": x.max(0),
        "facts": (x.shape, x.ndim, "text", x.dtype, x.sum().item()),
        "report": Report(x + 1),
    }


def assert_nested(actual, x):
    expected = nested(x)
    report, facts = actual.pop("report"), actual.pop("facts")
    assert type(report) is Report and report.note == "fine"
    assert_same(report.total, expected.pop("report").total)
    assert facts == expected.pop("facts") and type(facts[0]) is torch.Size
    assert_same(actual, expected)


def test_results_keep_their_structure_also_in_a_file(device, tmp_path):
    x = torch.arange(6.0).view(2, 3)
    ex = tx.compile(nested, (torch.randn(2, 3),), device=device)
    assert list(ex.get_output_info()[0])[:3] == ["pair_low", "pair_high_0", "best_values"]
    assert_nested(ex(x), x)
    ex.save(tmp_path / "nested.tx")
    assert_nested(tx.load(tmp_path / "nested.tx", device)(x), x)


def test_a_source_may_return_nothing_or_take_nothing(device):
    check(lambda x: (x.mul_(2), None)[1], 3, device=device)
    check(lambda: torch.arange(4) * 2, device=device)


def test_a_file_cannot_make_objects_of_other_classes():
    def result(kind, name):
        data = {"kind": kind, "items": ["tensor"], "keys": ["args"], "class": name}
        return CallSignature.from_json({"parameters": [], "result": data, "guards": []}).unflatten(["echo"])

    for kind in ("record", "object", "dict"):
        for name in ("subprocess:Popen", "os:system", "types:SimpleNamespace", "not_imported:Output"):
            assert result(kind, name) == {"args": "echo"}
    assert result("namedtuple", "subprocess:Popen") == ("echo",)
    assert result("namedtuple", f"{__name__}:Pair") == ("echo",)


def test_constants_survive_json():
    values = (None, True, 1, 1.0, -0.0, float("nan"), "a", torch.int8, torch.device("cpu"), slice(1, 2))
    calling = CallSignature(
        tuple((f"p{i}", TreeSpec.of(each, [])) for i, each in enumerate(values)), TreeSpec("tensor")
    )
    loaded = CallSignature.from_json(json.loads(json.dumps(calling.to_json(), allow_nan=False)))
    assert loaded.flatten(values, {}) == []
    for position in range(len(values)):
        with pytest.raises(tx.BindingError):
            loaded.flatten((), {f"p{position}": values[position - 1]})


@pytest.mark.parametrize(
    "damage",
    [
        {"result": {"kind": "code"}},
        {"result": {"kind": "dict", "items": ["tensor"], "keys": []}},
        {"result": {"kind": "constant", "value": {"dtype": "torch.load"}}},
        {"result": functools.reduce(lambda x, _: {"kind": "list", "items": [x]}, range(100), "tensor")},
        {"result": {"kind": "tensor", "device": "meta"}},
        {"parameters": 3},
        {"required": [1]},
        {"layouts": [{"position": 0, "patterns": [[]], "cause": "stride"}]},
        {"accesses": [["erase", 0]]},
        {"guards": [["eval", "1"]]},
    ],
)
def test_a_malformed_convention_is_refused(damage):
    with pytest.raises(tx.GraphError):
        CallSignature.from_json({"parameters": [], "result": "tensor", "guards": []} | damage)


def test_an_argument_cannot_be_given_other_tensors(device):
    def grow(cache, x):
        cache.keys = torch.cat([cache.keys, x])
        return x

    with pytest.raises(tx.UnsupportedError, match="into its argument 'cache'"):
        tx.compile(grow, (types.SimpleNamespace(keys=torch.ones(2)), torch.ones(1)), device=device)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "wrap",
    [Slotted, lambda y: {y}, lambda y: collections.deque([y]), lambda y: [iter([y])], lambda y: lambda: y],
)
def test_tensors_in_a_result_that_cannot_be_rebuilt_are_refused(wrap, device):
    with pytest.raises(tx.UnsupportedError, match="cannot rebuild"):
        tx.compile(lambda x: wrap(x + 1), (torch.ones(2),), device=device)


@pytest.mark.parametrize("holder", [Slotted, lambda value: types.SimpleNamespace(value=value)])
def test_an_argument_that_is_edited_after_it_was_baked_in_is_refused(holder, device):
    x, settings = torch.ones(2), holder([2])
    ex = tx.compile(lambda x, settings: x * settings.value[0], (x, settings), device=device)
    assert ex(x, settings).tolist() == [2, 2]
    settings.value[0] = 3
    with pytest.raises(tx.BindingError, match="edited since"):
        ex(x, settings)
