"""The binding rules."""

import gc
import weakref

import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.runtime.graphs import add_sub, compiled, counter, graph, increment, same


@pytest.mark.core
def test_bound_tensors_are_read_and_written_where_they_lie(on):
    ex = compiled(on, add_sub, a=[4], b=[4], c=[4])
    i = torch.arange(4.0)
    a, total, difference = on(i), on(i), on(i)
    ex.set_input_zero_copy("a", a)
    ex.set_input_zero_copy(1, on(i + 1), c=on(i - 1))
    ex.set_output_zero_copy("total", total)
    ex.set_output_zero_copy(1, difference)
    ex.run()
    assert same(total, 2 * i + 1) and same(difference, i + 2)
    a += 10
    ex.run()
    assert same(total, 2 * i + 11)
    assert ex.get_input("a") is a and ex.get_output(0) is total
    assert same(ex.get_output(0, torch.empty(4)), 2 * i + 11)


LAYOUTS = {
    "transposed": lambda base: base[:24].view(6, 4).t(),
    "sliced": lambda base: base[:48].view(4, 12)[:, ::2],
    "padded": lambda base: base[:32].view(4, 8)[:, :6],
    "misaligned": lambda base: base[1:25].view(4, 6),
    "broadcast": lambda base: base[3:9].expand(4, 6),
}


def test_each_layout_gets_a_plan_once_and_nothing_else_is_written(on):
    ex = compiled(on, increment, x=[4, 6])
    source = torch.arange(64.0)
    for _ in range(2):
        for name, view in LAYOUTS.items():
            written = LAYOUTS["sliced"] if name == "broadcast" else view
            x, y, expected = on(source), on(-source), -source
            written(expected).copy_(view(source) + 1)
            ex.set_input_zero_copy("x", view(x))
            ex.set_output_zero_copy(0, written(y))
            ex.run()
            assert same(y, expected) and same(x, source)
        assert len(ex.program.plans) == 1 + len(LAYOUTS)


def test_strides_of_unit_axes_and_of_empty_tensors_need_no_plan(on):
    ex = compiled(on, lambda g, x, none: (x + 1, none + 1), x=[1, 4], none=[0, 3])
    y, nothing = ex(on(torch.ones(4, 1)).t(), on(torch.ones(3, 0)).t())
    assert same(y, torch.full((1, 4), 2.0)) and nothing.shape == (0, 3)
    assert len(ex.program.plans) == 1


def test_every_bound_output_is_written(on):
    def outputs(g, x):
        t = x + 1
        return x, t, t, x.reshape(1, 4), g.constant(torch.arange(4.0))

    ex, x = compiled(on, outputs, x=[4]), torch.randn(4)
    expected = [x, x + 1, x + 1, x.reshape(1, 4), torch.arange(4.0)]
    bound = [on(torch.zeros_like(each)) for each in expected]
    for position, tensor in enumerate(bound):
        ex.set_output_zero_copy(position, tensor)
    ex.run(x=x)
    assert all(map(same, bound, expected))


def test_a_view_at_the_edge_of_the_graph(on):
    ex, x, y = (
        compiled(on, lambda g, x: x.reshape(1, 512), x=[512]),
        torch.randn(512),
        on(torch.zeros(1, 512)),
    )
    ex.set_input_zero_copy("x", on(x))
    ex.run()
    assert same(ex.get_output(0), x[None])
    ex.set_output_zero_copy(0, y)
    ex.run()
    assert same(y, x[None])


def test_a_refused_binding_names_the_tensor_and_leaves_the_old_one(on):
    ex, x, y = compiled(on, lambda g, x: {"y": x + 1}, x=[2, 3]), torch.randn(2, 3), on(torch.zeros(2, 3))
    ex.set_input_zero_copy("x", on(x))
    ex.set_output_zero_copy("y", y)
    refusals = [
        (r"'x'.*float32\[2, 3\].*float32\[4, 3\]", ex.set_input_zero_copy, "x", on(torch.ones(4, 3))),
        (r"'x'.*float32\[2, 3\].*int32\[2, 3\]", ex.set_input_zero_copy, "x", on(x.int())),
        (r"'x'.*float32\[2, 3\].*float64", ex.set_input, "x", x.double()),
        (r"'x'.*meta", ex.set_input_zero_copy, "x", x.to("meta")),
        (r"'x'.*sparse", ex.set_input, "x", x.to_sparse()),
        (r"'x'.*negated", ex.set_input_zero_copy, "x", torch._neg_view(on(x))),
        (r"'x'.*negative strides", ex.set_input_zero_copy, "x", x.numpy()[::-1]),
        (r"'x'.*list", ex.set_input, "x", x.tolist()),
        (r"'y'.*float32\[6\]", ex.set_output_zero_copy, "y", on(torch.ones(6))),
        (r"'y'.*overlaps itself", ex.set_output_zero_copy, "y", on(torch.ones(3)).expand(2, 3)),
        (r"'y'.*overlaps itself", ex.set_output_zero_copy, "y", on(torch.ones(5)).unfold(0, 3, 2)),
        (r"no output 'z'.*\['y'\]", ex.set_output_zero_copy, "z", y),
        (r"no input 1;", ex.set_input, 1, x),
        (r"no input -1;", ex.set_input, -1, x),
    ]
    for message, call, key, value in refusals:
        with pytest.raises(tx.BindingError, match=message):
            call(key, value)
        y.zero_()
        ex.run()
        assert same(y, x + 1)


def test_several_inputs_are_set_together_or_not_at_all(on):
    ex = compiled(on, lambda g, a, b: a - b, a=[2], b=[2])
    ex.set_input(a=torch.ones(2), b=torch.zeros(2))
    for call in (ex.set_input, ex.set_input_zero_copy):
        with pytest.raises(tx.BindingError):
            call(a=on(torch.full((2,), 5.0)), b=on(torch.ones(3)))
    ex.run(a=ex.get_input("b"), b=ex.get_input("a"))
    assert same(ex.get_output(0), -torch.ones(2))


def test_names(on):
    g = tx.GraphBuilder()
    x, w = g.input("input:0", [2]), g.input("w", [2])
    ex = tx.compile(g.graph([("y", x * w), ("y", x + w), ("z", x - w)]), device=on.device)
    with pytest.raises(tx.BindingError, match=r"'inptu'.*\['input:0', 'w'\]"):
        ex.set_input(inptu=torch.ones(2))
    ex.set_input("input:0", torch.full((2,), 3.0))
    with pytest.raises(tx.BindingError, match="no value is set for input 'w'"):
        ex.run()
    ex.run(w=torch.ones(2))
    with pytest.raises(tx.BindingError, match=r"ambiguous.*\['y:0', 'y:1'\]"):
        ex.get_output("y")
    assert [ex.get_output(key)[0].item() for key in ("y:0", "y:1", "z", "z:2", np.int64(1))] == [
        3,
        4,
        2,
        2,
        4,
    ]
    assert (ex.get_num_inputs(), ex.get_num_outputs()) == (2, 3)
    assert [ex.get_input_index(name) for name in ("w", "input:0", "nothing")] == [1, 0, -1]
    assert ex.get_input_info() == ({"input:0": (2,), "w": (2,)}, {"input:0": "float32", "w": "float32"})
    assert list(ex.get_output_info()[0]) == ["y:0", "y:1", "z"]


def test_inputs_may_be_called_key_value_and_self(device):
    g = tx.GraphBuilder()
    key, value, me = (g.input(name, [1]) for name in ("key", "value", "self"))
    ex = tx.compile(g.build(key * 100 + value * 10 + me), device=device)
    inputs = {name: torch.tensor([float(n)]) for n, name in enumerate(("key", "value", "self"), 1)}
    ex.set_input(**inputs)
    ex.run()
    assert ex.get_output(0).item() == ex(**inputs).item() == 123


def test_set_input_copies_and_never_writes_a_bound_tensor(on):
    ex, bound, x = compiled(on, increment, x=[4]), on(torch.zeros(4)), on(torch.ones(4))
    ex.set_input_zero_copy("x", bound)
    ex.set_input("x", x)
    x.zero_()
    ex.run()
    assert same(ex.get_output(0), torch.full((4,), 2.0)) and same(bound, torch.zeros(4))
    own = ex.get_input("x")
    ex.set_input_zero_copy("x", own)
    ex.run(x=np.arange(4))  # NumPy arrays are cast.
    assert same(ex.get_output(0), torch.arange(1.0, 5)) and same(own, torch.ones(4))


def test_the_live_output_is_overwritten_and_a_copy_is_not(on):
    ex = compiled(on, increment, x=[2, 2])
    live = ex.get_output(0)
    ex.run(x=torch.zeros(2, 2))
    copies = [
        np.empty((2, 2), "f4"),
        np.empty((2, 2), ">f4"),
        np.empty((2, 2), "f4")[::-1],
        on(torch.empty(2, 2)),
    ]
    assert all(ex.get_output(0, out) is out for out in copies)
    ex.run(x=torch.ones(2, 2))
    assert same(live, torch.full((2, 2), 2.0)) and all((out == 1).all() for out in copies)
    with pytest.raises(tx.BindingError, match=r"float32\[2, 2\].*float32\[4\]"):
        ex.get_output(0, np.empty(4, "f4"))


def test_bound_storage_is_kept_until_it_is_unbound(on):
    ex, b = compiled(on, increment, x=[64]), on(torch.full((64,), 5.0))
    ex.set_input_zero_copy("x", on(torch.zeros(64)))
    for _ in range(3):
        ex.run()
    ex.set_input_zero_copy("x", b)
    storage = weakref.ref(b.untyped_storage())
    del b
    junk = [on(torch.full((64,), -1.0)) for _ in range(8)]
    ex.run()
    assert same(ex.get_output(0), torch.full((64,), 6.0)) and junk
    ex.unbind("x")
    ex.synchronize()
    assert storage() is None
    with pytest.raises(tx.BindingError, match="'x'"):
        ex.run()


def test_unbind(on):
    ex, y = compiled(on, lambda g, a, b: a + b, a=[2], b=[2]), on(torch.zeros(2))
    ex.set_input_zero_copy("a", on(torch.ones(2)))
    ex.set_input("b", torch.ones(2))
    ex.set_output_zero_copy(0, y)
    ex.unbind(0)  # The output, which is what was bound by that key.
    ex.run()
    assert same(y, torch.zeros(2)) and same(ex.get_output(0), torch.full((2,), 2.0))
    ex.unbind()
    with pytest.raises(tx.BindingError, match=r"for input 'a'$"):
        ex.run()
    with pytest.raises(tx.BindingError, match="'c'"):
        ex.unbind("c")


def test_a_bound_tensor_that_moves_is_followed_or_refused(device):
    ex = tx.compile(graph(increment, x=[4]), device=device)
    x, y = torch.zeros(4, device=device), torch.zeros(4, device=device)
    ex.set_input_zero_copy("x", x)
    ex.set_output_zero_copy(0, y)
    ex.run()
    x.data = torch.arange(8.0, device=device)[::2]
    ex.run()
    assert same(y, torch.tensor([1.0, 3, 5, 7]))
    y.resize_(1 << 16)
    with pytest.raises(tx.BindingError, match=r"float32\[65536\]"):
        ex.run()
    y.resize_(4).zero_()
    ex.run()
    assert same(y, torch.tensor([1.0, 3, 5, 7]))
    x.untyped_storage().resize_(0)
    with pytest.raises(tx.BindingError, match="'x': its storage"):
        ex.run()


def test_resizing_the_executors_own_tensors_is_harmless(device):
    ex = tx.compile(graph(counter, x=[4]), device=device)
    ex.run(x=torch.ones(4))
    for tensor in (ex.get_input(0), ex.get_output(0), ex.state["total"]):
        tensor.resize_(1 << 16)
    gc.collect(0)
    ex.run()
    assert same(ex.get_output(0), torch.full((4,), 2.0))


def test_one_tensor_as_input_and_output_of_an_elementwise_graph(on):
    ex, s = compiled(on, increment, s=[4]), on(torch.zeros(4))
    ex.set_input_zero_copy("s", s)
    ex.set_output_zero_copy(0, s)
    for expected in (1.0, 2.0, 3.0):
        ex.run()
        assert same(s, torch.full((4,), expected))
    assert same(ex(s, out=s), torch.full((4,), 4.0))


def test_overlap_that_could_change_the_result_is_refused(on):
    source = torch.arange(100.0)
    base = on(source)
    shifted = compiled(on, lambda g, x: (x + 1, x + 2), x=[8])
    shifted(base[:8], out=(base[16:24], base[32:40]))
    base.copy_(source)
    for out in [(base[4:12], base[32:40]), (base[16:24], base[20:28]), (base[16:24], base[16:24])]:
        with pytest.raises(tx.BindingError, match="overlap in memory"):
            shifted(base[:8], out=out)
    cube = base.view(4, 5, 5)
    with pytest.raises(tx.BindingError, match=r"input 'x' and output .* overlap"):
        compiled(on, lambda g, x: x.transpose(1, 2), x=[4, 5, 5])(cube, out=cube)
    with pytest.raises(tx.BindingError, match="overlap"):
        compiled(on, increment, x=[4, 5, 5])(cube, out=cube.transpose(1, 2))
    assert same(base, source)


def test_interleaved_slices_of_one_buffer_do_not_overlap(on):
    ex, table = compiled(on, lambda g, x: (x + 1, x.flip(0)), x=[4]), on(torch.zeros(4, 3))
    table[:, 0] = torch.arange(4.0)
    ex(table[:, 0], out=(table[:, 1], table[:, 2]))
    assert same(table, torch.tensor([[0.0, 1, 3], [1, 2, 2], [2, 3, 1], [3, 4, 0]]))


def test_state_is_no_output_buffer(on):
    ex = compiled(on, counter, x=[4])
    with pytest.raises(tx.BindingError, match="state 'total'"):
        ex(on(torch.ones(4)), out=ex.state["total"])
    assert same(ex.state["total"], torch.zeros(4))


@pytest.mark.long
def test_a_large_transpose_in_place_is_refused(device):
    ex = tx.compile(graph(lambda g, x: x.transpose(1, 2), x=[80000, 5, 5]), device=device)
    x = torch.randn(80000, 5, 5, device=device)
    with pytest.raises(tx.BindingError, match="overlap"):
        ex(x, out=x)
