"""Calls: what they take, what they return, and what they leave alone."""

import types

import ml_dtypes
import numpy as np
import pytest
import torch

import tritonexec as tx
from tests import simulated_gpu
from tests.runtime.graphs import add_sub, compiled, graph, increment, same
from tritonexec.runtime import dlpack


class Producer:
    """Offers a value through DLPack alone."""

    def __init__(self, value):
        self.__dlpack__, self.__dlpack_device__ = value.__dlpack__, value.__dlpack_device__


@pytest.mark.core
def test_results_are_the_callers_to_keep(on):
    ex, i = compiled(on, add_sub, a=[4], b=[4], c=[4]), torch.arange(4.0)
    results = [ex(on(i + n), on(i), c=on(i)) for n in range(3)]
    for n, (total, difference) in enumerate(results):
        assert same(total, 2 * i + n) and same(difference, i + n)


def test_out(on):
    ex, x = compiled(on, add_sub, a=[4], b=[4], c=[4]), on(torch.ones(4))
    for _ in range(3):
        out = [on(torch.zeros(4)), on(torch.zeros(4))]
        total, difference = ex(x, x, x, out=out)
        assert total is out[0] and difference is out[1] and same(total, torch.full((4,), 2.0))
    total, difference = ex(x, x, x, out=(None, out[0]))
    assert difference is out[0] and same(out[0], torch.ones(4)) and same(total, torch.full((4,), 2.0))
    for wrong in (x, (), [*out, x]):
        with pytest.raises(tx.BindingError, match=r"out: expected.*'total', 'difference'"):
            ex(x, x, x, out=wrong)


def test_a_known_route_is_not_taken_by_tensors_that_differ(on):
    ex, x = compiled(on, increment, x=[4, 4]), torch.randn(4, 4)
    longer = torch.cat([torch.zeros(1), x.flatten()])
    for unlike in (
        on(x.t().contiguous()).t(),
        on(longer)[1:].view(4, 4),
        torch._neg_view(on(-x)),
        x,
        x.numpy(),
    ):
        assert same(ex(on(x)), x + 1) and same(ex(on(x)), x + 1) and same(ex(unlike), x + 1)
    for wrong in (on(x.int()), on(x[:2]), on(x[None]), x.to("meta"), x.to_sparse(), None):
        assert same(ex(on(x)), x + 1) and ex.plan is ex.program.plan
        with pytest.raises(tx.BindingError, match="'x'"):
            ex(wrong)


def test_a_call_leaves_the_bindings(on):
    ex, x, y = compiled(on, increment, x=[4]), on(torch.zeros(4)), on(torch.zeros(4))
    ex.set_input_zero_copy("x", x)
    ex.set_output_zero_copy(0, y)
    for n in range(3):
        result = ex(on(torch.full((4,), 10.0)))
        assert same(y, torch.full((4,), float(n)))
        x.fill_(n)
        ex.run()
        assert same(y, torch.full((4,), n + 1.0)) and same(result, torch.full((4,), 11.0))


def test_wrong_arguments(device):
    ex, x = tx.compile(graph(add_sub, a=[4], b=[4], c=[4]), device=device), torch.ones(4)
    for message, args, kwargs in [
        ("missing input 'c'", (x, x), {}),
        ("expected 3 inputs", (x, x, x, x), {}),
        ("'a' was given twice", (x, x, x), {"a": x}),
        ("no input 'd'", (x, x), {"d": x}),
    ]:
        with pytest.raises(tx.BindingError, match=message):
            ex(*args, **kwargs)


@pytest.mark.filterwarnings("error")
def test_numpy_arrays_of_every_make(on):
    ex, x = compiled(on, increment, x=[3, 4]), np.arange(12, dtype="f4").reshape(3, 4)
    frozen = x.copy()
    frozen.flags.writeable = False
    packed = np.zeros((3, 4), [("tag", "u1"), ("x", "f4")])
    packed["x"] = x
    arrays = [
        x.astype(">f4"),
        np.asfortranarray(x),
        frozen,
        x[::-1, ::-1],
        packed["x"],
        np.broadcast_to(x[0], (3, 4)),
    ]
    for array in arrays:
        expected = torch.from_numpy(array.astype("f4", order="C")) + 1
        ex.run(x=array)
        assert same(ex(array), expected) and same(ex.get_output(0), expected)
    for wrong in (x.astype("f8"), x.astype("U3"), x.astype("c8")):
        with pytest.raises(tx.BindingError, match="'x'"):
            ex(wrong)


def test_bfloat16_bool_and_scalars(on):
    kinds = {"x": ([2], torch.bfloat16), "keep": ([2], torch.bool), "n": ([], torch.int64)}
    ex = compiled(on, lambda g, x, keep, n: g.where(keep, x, x * n), **kinds)
    x, keep = np.array([1, 2], ml_dtypes.bfloat16), np.array([True, False])
    for n in (3, np.int64(3), np.array(3)):
        assert same(ex(x, keep, n), torch.tensor([1, 6], dtype=torch.bfloat16))
    for wrong in (2.5, 1 << 70):
        with pytest.raises(tx.BindingError, match="'n': expected int64"):
            ex(x, keep, wrong)


def test_numpy_arrays_bind_in_place_on_the_host():
    ex, x, y = tx.compile(graph(increment, x=[4]), device="cpu"), np.zeros(4, "f4"), np.zeros(4, "f4")
    ex.set_input_zero_copy("x", x)
    ex.set_output_zero_copy(0, y)
    x += 2
    ex.run()
    assert (y == 3).all()
    x.flags.writeable = False
    for frozen in (x, Producer(x)):
        with pytest.raises(tx.BindingError, match="read-only"):
            ex.set_output_zero_copy(0, frozen)


def test_dlpack_producers(on):
    ex, x = compiled(on, increment, x=[2, 3]), np.arange(6, dtype="f4").reshape(2, 3)
    for array in (x, x[::-1], x[::-1, ::-1]):
        assert same(ex(Producer(array)), torch.from_numpy(array + 1))
    out = on(torch.zeros(2, 3))
    if on.device == "cpu":
        ex(Producer(on(torch.ones(2, 3))), out=Producer(out))
        assert same(out, torch.full((2, 3), 2.0))


def test_autograd_and_inference_mode(on):
    with torch.inference_mode():
        ex = compiled(on, increment, x=[4])
        frozen = on(torch.ones(4))
        ex.run(x=frozen)
    ex.get_input("x").add_(1)
    ex.run()
    assert same(ex.get_output(0), torch.full((4,), 3.0))
    for x in (frozen, frozen, on(torch.ones(4)).requires_grad_(), torch.nn.Parameter(torch.ones(4))):
        y = ex(x)
        ex.run(x=x)
        assert not y.requires_grad and same(y, torch.full((4,), 2.0)) and same(ex.get_output(0), y.cpu())
    assert same(ex(on(torch.zeros(4)), out=frozen), torch.ones(4))


def test_mutated_inputs_are_written_wherever_they_lie(on):
    def double(g, x):
        g.update(x, x * 2)
        return x + 1

    ex, i = compiled(on, double, x=[4]), torch.arange(4.0)
    values = [
        on(i),
        i.clone(),
        torch._neg_view(on(-i)),
        i.numpy().copy(),
        i.numpy().astype(">f4"),
        i.numpy()[::-1].copy()[::-1],
    ]
    for x in values:
        assert same(ex(x), i + 1) and same(ex(x), 2 * i + 1)
        assert x.tolist() == [0, 4, 8, 12]
    with pytest.raises(tx.BindingError, match="overlaps itself"):
        ex(on(torch.ones(1)).expand(4))
    with pytest.raises(tx.BindingError, match="read-only"):
        ex(np.frombuffer(bytes(16), "f4"))


def test_arguments_and_results_nest_as_in_the_source(device):
    def source(pair, *, scale):
        return {"sum": pair[0] + pair[1], "rest": [pair[0] * scale, (pair[1],)]}

    a, b, scale = torch.randn(3, 4, device=device)
    ex = tx.compile(source, {"pair": [a, b], "scale": scale}, device=device)
    for _ in range(2):
        torch.testing.assert_close(ex([b, a], scale=scale), source([b, a], scale=scale))


def test_a_graph_with_no_inputs(on):
    ex = compiled(on, lambda g: g.arange(3))
    assert same(ex(), torch.arange(3)) and same(ex(), torch.arange(3))


def test_an_index_out_of_range_raises_once(on):
    ex = compiled(on, lambda g, i: g.constant(torch.arange(4.0)).index_select(0, i), i=([2], torch.int64))
    with pytest.raises(tx.Error, match="out of range"):
        ex(torch.tensor([0, 4]))
        ex.synchronize()
    ex.synchronize()
    assert same(ex(torch.tensor([3, 1])), torch.tensor([3.0, 1]))
    with pytest.raises(tx.Error, match="out of range"):
        ex.run(i=torch.tensor([-9, 0]))
        ex.get_output(0, np.empty(2, "f4"))


def test_negative_integers_nan_and_rounding(on):
    def divisions(g, a, b):
        return a.floor_divide(b), a.remainder(b), a.fmod(b)

    integers = ([2], torch.int32)
    results = compiled(on, divisions, a=integers, b=integers)(np.int32([-7, 7]), np.int32([2, -2]))
    assert [each.tolist() for each in results] == [[-4, -4], [1, -1], [-1, 1]]

    def maxima(g, a, b):
        return (
            a.maximum(b),
            b.maximum(a),
            a.relu(),
            a.clamp(0, 1),
            g.stack([a, b]).amax(0),
            g.stack([b, a]).amax(0),
        )

    assert all(
        y.isnan().all() for y in compiled(on, maxima, a=[1], b=[1])(np.float32([np.nan]), np.float32([1]))
    )

    def square(g, x):
        y = x * x
        return y, y / x, y.isinf()

    results = compiled(on, square, x=([1], torch.float16))(np.float16([300]))
    assert [each.item() for each in results] == [np.inf, np.inf, True]


@pytest.mark.gpu
@pytest.mark.skipif(simulated_gpu.is_active(), reason="it would take an hour")
def test_past_two_billion_elements(device):
    count = 2**31 + 16
    ex = tx.compile(graph(increment, x=([count], torch.int8)), device=device)
    x = torch.zeros(count, dtype=torch.int8, device=device)
    x[-16:] = torch.arange(16)
    assert ex(x, out=x)[-17:].tolist() == [1, *range(1, 17)]
    del x
    ex = tx.compile(
        graph(lambda g, a, b: a + b, a=([65537, 1], torch.int8), b=([1, 32768], torch.int8)), device=device
    )
    a, b = (torch.randint(0, 50, shape, dtype=torch.int8) for shape in ((65537, 1), (1, 32768)))
    assert same(ex(a, b)[-2:], a[-2:] + b)


def test_offsets_past_two_billion(device):
    memory = torch.empty(2**31 + 16, dtype=torch.int8, device=device)  # Only three pages are ever touched.
    x, y = memory[:: 2**30], memory[8 :: 2**30]
    x.copy_(torch.tensor([1, 2, 3]))
    tx.compile(graph(increment, x=([3], torch.int8)), device=device)(x, out=y)
    assert y.tolist() == [2, 3, 4]


def with_stride(array, stride):
    """A producer that describes the array's one axis with this stride."""

    def export(**options):
        capsule = array.__dlpack__()
        dlpack._Tensor.from_address(dlpack._address_of(capsule, b"dltensor")).strides[0] = stride
        return capsule

    return types.SimpleNamespace(__dlpack__=export, __dlpack_device__=array.__dlpack_device__)


@pytest.mark.parametrize(
    ("dtype", "step"), [("float32", -1), ("float32", -2), ("float64", -1), ("float16", -2)]
)
def test_a_negative_stride_that_has_wrapped(on, dtype, step):
    array, g = np.arange(8, dtype=dtype)[::step], tx.GraphBuilder()
    ex = tx.compile(g.build(g.input("x", array.shape, getattr(torch, dtype)) + 1), device=on.device)
    assert same(
        ex(with_stride(array, array.strides[0] % 2**64 // array.itemsize)), torch.from_numpy(array + 1)
    )


@pytest.mark.parametrize("stride", [2**60, -(2**60), 2**50])
def test_a_stride_that_no_memory_has(on, stride):
    ex = compiled(on, increment, x=[4])
    with pytest.raises(tx.BindingError, match="no memory can hold"):
        ex(with_stride(np.ones(8, np.float32)[::2], stride))


def test_a_wrong_size_says_how_to_let_it_vary(on):
    ex = compiled(on, increment, x=[2, 3])
    for action in (
        lambda: ex(torch.ones(4, 3)),
        lambda: ex.run(x=torch.ones(4, 3)),
        lambda: ex.prepare((4, 3)),
    ):
        with pytest.raises(tx.BindingError, match="dynamic_shapes"):
            action()
