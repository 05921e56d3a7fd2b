"""Dict order, arguments that are left out, tensors that overlap, and casts."""

import pickle
from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass
from functools import partial
from itertools import permutations
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.frontends.torch.checks import assert_same


def table(keys, device="cpu"):
    return {key: torch.full((2,), float(ord(key)), device=device) for key in keys}


def with_copies(ex, tmp_path, device):
    ex.save(tmp_path / "program.tx")
    ex.program.source.save(tmp_path / "graph.json")
    files = tx.load(tmp_path / "program.tx", device), tx.compile(tmp_path / "graph.json", device=device)
    return ex, pickle.loads(pickle.dumps(ex)), *files


@pytest.mark.parametrize(
    "source",
    [
        lambda d: torch.cat(list(d.values())),
        lambda d: list(d.values())[1] * 2,
        lambda d: torch.cat([x for key, x in d.items() if key != "a"]),
        lambda d: (d["a"] * 2, list(d)),
        lambda d: OrderedDict((key, x * 2) for key, x in d.items()),
    ],
)
def test_a_dict_whose_order_matters_must_keep_it(source, device):
    ex = tx.compile(source, (table("abc"),), device=device)
    assert_same(ex(table("abc")), source(table("abc")))
    for keys in list(permutations("abc"))[1:]:
        with pytest.raises(tx.BindingError, match="order of the keys of d"):
            ex(table(keys))


@pytest.mark.parametrize(
    "source",
    [
        lambda d: d["a"] - d["b"] * d["c"],
        lambda d: (lambda a, b, c: a - b * c)(**d),
        lambda d: torch.cat([d[key] for key in sorted(d)]),
        lambda d: sum(d.values()),
        lambda d: {key: x * 2 for key, x in d.items()},
    ],
)
def test_any_other_dict_may_come_in_any_order(source, device):
    ex = tx.compile(source, (table("abc"),), device=device)
    for keys in permutations("abc"):
        torch.testing.assert_close(ex(table(keys)), source(table(keys, device)))


def test_each_nested_dict_has_its_own_rule_also_in_a_file(device, tmp_path):
    def source(outer):
        pairs = zip(outer["lists"][0].values(), outer["lists"][1].values())
        return sum(a * b for a, b in pairs) + outer["keyed"]["x"]

    def nest(first, second, keyed, order=list):
        return dict(order([("lists", [table(first), table(second)]), ("keyed", table(keyed))]))

    ex = tx.compile(source, (nest("ab", "cd", "xy"),), device=device)
    for each in with_copies(ex, tmp_path, device):
        assert_same(each(outer=nest("ab", "cd", "yx", reversed)), source(nest("ab", "cd", "xy")))
        with pytest.raises(tx.BindingError, match=r"outer\['lists'\]\[1\]"):
            each(nest("ab", "dc", "xy"))


def test_the_order_of_keywords_and_of_constants_counts_too(device):
    ex = tx.compile(lambda **parts: torch.cat(list(parts.values())), table("ab"), device=device)
    assert ex(**table("ab")).tolist() == [97, 97, 98, 98]
    with pytest.raises(tx.BindingError, match="order of the keyword arguments"):
        ex(**table("ba"))
    ex = tx.compile(lambda **parts: parts["a"] - parts["b"], table("ab"), device=device)
    assert ex(**table("ba")).tolist() == [-1, -1]
    x = torch.ones(2)
    ex = tx.compile(lambda x, gains: x * next(iter(gains.values())), (x, {"a": 2, "b": 3}), device=device)
    with pytest.raises(tx.BindingError, match="order"):
        ex(x, {"b": 3, "a": 2})


def test_the_order_of_fields_and_of_attributes_counts_too(device):
    a, b = table("ab").values()
    for source, example, other in [
        (lambda p: p.a - p.b, namedtuple("P", "a b")(a, b), namedtuple("Q", "b a")(b, a)),
        (lambda o: torch.cat([*vars(o).values()]), SimpleNamespace(a=a, b=b), SimpleNamespace(b=b, a=a)),
    ]:
        ex = tx.compile(source, (example,), device=device)
        assert_same(ex(example), source(example))
        with pytest.raises(tx.BindingError, match=r"got \['b', 'a'\]"):
            ex(other)


def scaled(x, gain=1.0, axes=(0,), **options):
    return (x * gain).flip(axes) + options.get("bias", 0)


@pytest.mark.parametrize("baked", [{"gain": 0.5}, {"gain": 1}, {"axes": (1,)}, {"axes": ()}, {"bias": 2}])
def test_an_argument_cannot_be_left_out_where_its_default_differs(baked, device, tmp_path):
    x = torch.randn(2, 2)
    ex = tx.compile(scaled, {"x": x, **baked}, device=device)
    for each in with_copies(ex, tmp_path, device):
        assert_same(each(x, **baked), scaled(x, **baked))
        for call in (partial(each, x), partial(each, x=x)):
            with pytest.raises(tx.BindingError, match=f"{min(baked)}' was left out"):
                call()
    ex.run(x=x)  # It takes the graph's inputs, and no other argument of the source.
    assert_same(ex.get_output(0), scaled(x, **baked))


def test_it_can_where_the_default_is_the_same_or_there_is_none(device):
    x = torch.randn(2, 2)
    assert_same(tx.compile(scaled, (x, 1.0, (0,)), device=device)(x), scaled(x))
    assert_same(tx.compile(lambda x, gain: x * gain, (x, 2), device=device)(x), x * 2)


def test_arguments_after_one_that_the_example_skipped_go_by_name(device, tmp_path):
    def source(x, gain=1.0, bias=0.0):
        return x * gain + bias

    x, y = torch.randn(2, 3)
    for ex in with_copies(tx.compile(source, {"x": x, "bias": y}, device=device), tmp_path, device):
        assert_same(ex(x, bias=y), x + y)
        with pytest.raises(tx.BindingError, match=r"pass \['bias'\] by name"):
            ex(x, y)


def test_they_may_go_by_position_if_the_source_could_not_take_them_so(device):
    x, y = torch.randn(2, 3)
    ex = tx.compile(
        lambda x, axes=(0,), bias=0: x.flip(tuple(axes)) + bias, {"x": x, "bias": y}, device=device
    )
    assert_same(ex(x, y), x.flip(0) + y)


class SelfAware(torch.nn.Module):
    def forward(self, a, b):
        return a * 2 if a is b else a - b


@pytest.mark.parametrize("source", [SelfAware(), lambda a, b: a * len({id(a), id(b)})])
def test_one_tensor_twice_is_refused_if_the_source_tests_for_that(source, device, tmp_path):
    x, y = torch.randn(2, 3, device=device).clone()
    for ex in with_copies(tx.compile(source, (x, y), device=device), tmp_path, device):
        ex.set_input_zero_copy(a=x, b=y)
        ex.run()
        ex.set_input_zero_copy(b=x)
        for call in (ex.run, partial(ex, x, x)):
            assert_same(ex(x, y), source(x, y))
            with pytest.raises(tx.BindingError, match="are one tensor"):
                call()


def test_it_is_served_if_the_test_changes_nothing_or_is_a_librarys_shortcut(device):
    x, attention = torch.randn(2, 4), torch.nn.MultiheadAttention(4, 1).eval()
    for source in (lambda a, b: a - b * (type(a) is type(b)), lambda a, b: attention(a, b, b)[0]):
        assert_same(tx.compile(source, (x, x), device=device)(x, x), source(x, x))


def test_a_dataclass_among_the_settings_costs_no_further_trace(device, capsys):
    settings = make_dataclass("Settings", ["gain"])(2.0)

    def source(a, b):
        print("traced")
        return a - b * settings.gain

    x = torch.randn(2)
    assert_same(tx.compile(source, (x, x), device=device)(x, x), -x)
    assert capsys.readouterr().out == "traced\n"


@pytest.mark.parametrize(
    "source", [lambda x, at: x * 2 if isinstance(at, list) else x * 3, lambda x, at: x[at] * 2]
)
@pytest.mark.parametrize(("own", "other"), [(list, tuple), (tuple, list)])
def test_a_tuple_for_a_list_is_refused_if_the_source_tells_them_apart(source, own, other, device, tmp_path):
    x = torch.randn(2, 3, device=device)
    for ex in with_copies(tx.compile(source, (x, own([1, 0])), device=device), tmp_path, device):
        assert_same(ex(x, own([1, 0])), source(x, own([1, 0])))
        with pytest.raises(tx.BindingError, match="tells lists from tuples"):
            ex(x, other([1, 0]))


def test_a_tuple_for_a_list_is_served_where_the_source_takes_both(device):
    def source(either, exact):
        return torch.cat(either) * (2 if isinstance(exact, list) else 3)

    x = torch.randn(2, device=device)
    ex = tx.compile(source, ([x, x], [x]), device=device)
    assert_same(ex((x, -x), [x]), source((x, -x), [x]))


def test_an_object_whose_class_overrides_a_method_is_refused(device):
    class Doubling:
        def __init__(self, x):
            self.x = x

        def scaled(self):
            return self.x * 2

    class Tripling(Doubling):
        def scaled(self):
            return self.x * 3

    x = torch.randn(2, device=device)
    ex = tx.compile(lambda box: box.scaled(), (Doubling(x),), device=device)
    assert_same(ex(type("Renamed", (Doubling,), {})(x)), x * 2)
    with pytest.raises(tx.BindingError, match="another 'scaled'"):
        ex(Tripling(x))


def test_requires_grad_is_refused_only_if_it_changes_the_result(device, tmp_path):
    x = torch.randn(2, device=device)
    wanting = x.clone().requires_grad_()
    ex = tx.compile(lambda x: x * 2 if x.requires_grad else x * 3, (x,), device=device)
    for each in with_copies(ex, tmp_path, device):
        assert_same(each(x), x * 3)
        with torch.no_grad(), pytest.raises(tx.BindingError, match="requires a gradient"):
            each(wanting)
    ex = tx.compile(lambda x: (x.detach() if x.requires_grad else x) * 3, (x,), device=device)
    assert_same(ex(wanting), x * 3)


def write_then_read(a, b):
    a.add_(1)
    return b * 1


def take_view_then_write(a, b):
    view = b.view(2, 2)
    a.add_(1)
    return view


def write_and_restore(a, b):
    old = a.clone()
    y = (a.zero_(), b * 1)[1]
    a.copy_(old)
    return y


def write_then_wait(a, b):
    a.add_(1)
    return b[b > 0]


@pytest.mark.parametrize(
    "source", [write_then_read, take_view_then_write, write_and_restore, write_then_wait]
)
def test_a_read_after_a_write_to_the_same_memory_is_refused(source, device):
    memory = torch.ones(8, device=device)
    x = memory[:4]
    ex = tx.compile(source, (x, x), device=device)
    assert_same(ex(memory[::2], memory[1::2]), source(torch.ones(4), torch.ones(4)))
    assert_same(ex(x.fill_(1), memory[4:].fill_(1)), source(torch.ones(4), torch.ones(4)))
    before = memory.clone()
    for a, b in ((x, x), (x, x.detach()), (x, memory[3:7]), (memory[::2], memory[2:6])):
        with pytest.raises(tx.BindingError, match="overlap in memory"):
            ex(a, b)
    assert_same(memory, before)


def test_overlap_is_refused_for_every_way_in_and_every_copy(device, tmp_path):
    x, host, array = torch.ones(4, device=device), torch.ones(4), np.ones(4, np.float32)
    for ex in with_copies(tx.compile(write_then_read, (x, x + 1), device=device), tmp_path, device):
        ex.set_input_zero_copy(a=x, b=x.clone())
        ex.run()
        ex.set_input_zero_copy(b=x)
        for call in (ex.run, partial(ex, b=x, a=x), partial(ex, host, host), partial(ex, array, array[::-1])):
            with pytest.raises(tx.BindingError, match="reads the first after it has written"):
                call()


@pytest.mark.parametrize("source", [lambda a, b: a.add_(b) * 1, lambda a, b: a * b])
def test_overlap_that_eager_would_not_notice_is_served(source, device):
    x, eager = torch.arange(4.0, device=device), torch.arange(4.0)
    ex = tx.compile(source, (x, x + 1), device=device)
    assert_same((ex(x, x), x), (source(eager, eager), eager))


def test_an_input_that_is_state_is_refused_if_it_is_read_after_the_write(device):
    total = torch.ones(4)
    ex = tx.compile(lambda x: (total.add_(1), x * 1)[1], (torch.ones(4),), device=device)
    with pytest.raises(tx.BindingError, match="input 'x' and state 'total' overlap"):
        ex(ex.state["total"])
    assert ex.state["total"].tolist() == [1] * 4


def identity(dtype, device):
    g = tx.GraphBuilder()
    return tx.compile(g.build(y=g.input("x", (2,), dtype).flip(0)), device=device)


LOST = [
    (torch.int32, [2**32 + 5, 0], np.int64),
    (torch.int32, [0.7, 0], np.float64),
    (torch.int32, [np.nan, 0], np.float64),
    (torch.int32, [2.0**31, 0], np.float32),
    (torch.uint8, [-1, 0], np.int8),
    (torch.int64, [2**63, 0], np.uint64),
    (torch.bool, [2, 0], np.int64),
    (torch.float32, [2**24 + 1, 0], np.int64),
    (torch.float32, [1e39, 0], np.float64),
    (torch.float16, [1e5, 0], ml_dtypes.bfloat16),
    (torch.float16, [-(2**31), 0], np.int32),
    (torch.float8_e4m3fn, [np.inf, 0], np.float32),
]
KEPT = [
    (torch.int32, [2**31 - 1, -(2**31)], np.int64),
    (torch.int32, [3.0, -0.0], np.float64),
    (torch.bool, [1, 0], np.int64),
    (torch.float32, [True, False], np.bool_),
    (torch.float32, [0.1, 1e-300], ">f8"),
    (torch.bfloat16, [np.nan, -np.inf], np.float64),
    (torch.bfloat16, [256, -3], np.int64),
    (torch.float16, [65504.5, 0], np.float32),
]


@pytest.mark.parametrize(("dtype", "values", "given"), LOST)
def test_a_cast_that_loses_values_is_refused(dtype, values, given, device):
    ex, array = identity(dtype, device), np.array(values, given)
    for give in (ex.set_input, ex.run, ex.check, lambda **inputs: ex.load_params(inputs)):
        with pytest.raises(tx.BindingError, match="cannot hold"):
            give(x=array)


@pytest.mark.parametrize(("dtype", "values", "given"), KEPT)
def test_a_cast_may_round_a_float_or_keep_every_value(dtype, values, given, device):
    ex = identity(dtype, device)
    ex.set_input(x=np.array(values, given))
    assert_same(ex.get_input(0), torch.tensor(values, dtype=torch.float64).to(dtype))


def test_a_python_number_may_not_overflow(device):
    ex = tx.compile(lambda x: x * 1, (torch.ones((), dtype=torch.float16),), device=device)
    assert ex(float("inf")).item() == float("inf") and ex(0.1).item() == torch.tensor(0.1).half().item()
    with pytest.raises(tx.BindingError, match="the number 100000"):
        ex(1e5)
