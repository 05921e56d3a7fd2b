"""A call in any layout gives what eager torch gives, and writes what it writes, or is refused."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.frontends.torch.checks import assert_same
from tritonexec.frontends.torch import premises

# Each makes a tensor of 2 x 3 x 4 from 96 elements.
LAYOUTS = {
    "contiguous": lambda memory: memory[:24].view(2, 3, 4),
    "reversed": lambda memory: memory[:24].view(4, 3, 2).permute(2, 1, 0),
    "transposed": lambda memory: memory[:24].view(2, 4, 3).mT,
    "swapped": lambda memory: memory[:24].view(3, 2, 4).transpose(0, 1),
    "spread": lambda memory: memory[:72:3].view(2, 3, 4),
    "pitched": lambda memory: memory.view(2, 4, 12)[:, 1:, :4],
}


def outcome(function, layout, device):
    """What the function returns, and what it leaves in the memory of its argument."""
    memory = torch.arange(96.0, device=device)
    return function(LAYOUTS[layout](memory)), memory


def served(ex, source, device):
    """The layouts that are not refused. A refusal writes nothing, and any other call is eager's."""
    found = []
    for layout, view in LAYOUTS.items():
        memory = torch.arange(96.0, device=device)
        try:
            result = ex(view(memory))
        except tx.BindingError as error:
            assert "depends on its layout" in str(error) and memory.tolist() == list(range(96))
        else:
            assert_same((result, memory), outcome(source, layout, "cpu"))
            found.append(layout)
    return found


def compiled(source, layout, device, **options):
    return tx.compile(source, (LAYOUTS[layout](torch.zeros(96, device=device)),), device=device, **options)


def zeroes_if_contiguous(x):
    x.contiguous().zero_()
    return x.sum()


def writes_through_intermediate(x):
    y = x * 2
    y.reshape(-1).add_(1)
    return y


def reads_copy_after_write(x):
    flat = x.flatten()
    x.add_(1)
    return flat * 1


def writes_in_a_mode(x):
    with torch.enable_grad():
        x.ravel().add_(1)
    return x * 1


DEPENDENT = {
    "contiguous": zeroes_if_contiguous,
    "reshape": lambda x: x.reshape(-1).add_(1) * 1,
    "flatten": reads_copy_after_write,
    "ravel": writes_in_a_mode,
    "part": lambda x: x[0].contiguous().add_(1) * 1,
    "column": lambda x: x[:, 0].reshape(-1).add_(1) * 1,
    "intermediate": writes_through_intermediate,
    "to": lambda x: x[None].to(memory_format=torch.channels_last).add_(1) * 1,
    "is_contiguous": lambda x: x * 2 if x.is_contiguous() else x * 3,
    "vmap": torch.vmap(lambda row: row.contiguous().add_(1) * 1),
    "stride": lambda x: x * x.stride(1),
    "derived stride": lambda x: x + (x * 2).stride(0),
    "as_strided_copy": lambda x: torch.as_strided_copy(x, (2, 2), (1, 4)),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_source_that_depends_on_layout_serves_its_example_and_is_never_wrong(name, device):
    source = DEPENDENT[name]
    assert "contiguous" in served(compiled(source, "contiguous", device), source, device)


@pytest.mark.parametrize("layout", ["reversed", "pitched"])
@pytest.mark.parametrize("name", ["contiguous", "flatten", "is_contiguous", "stride"])
def test_an_example_in_another_layout_is_traced_as_it_is(name, layout, device):
    source = DEPENDENT[name]
    assert layout in served(compiled(source, layout, device), source, device)


def makes_contiguous(x):
    if not x.is_contiguous():
        x = x.contiguous()
    return x.view(-1) * 2


INDEPENDENT = {
    "question": makes_contiguous,
    "write": lambda x: x.add_(1).reshape(-1) * 2,
    "split axis": lambda x: x.reshape(2, 3, 2, 2).add_(1) * 1,
    "intermediate": lambda x: (x * 2).contiguous().add_(1).flatten().relu_(),
    "write to a copy": lambda x: x.contiguous().add_(1) * 1,
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_every_layout_is_served_where_one_graph_will_do(name, device):
    source = INDEPENDENT[name]
    assert served(compiled(source, "transposed", device), source, device) == list(LAYOUTS)


def test_a_write_to_a_copy_stays_there_however_the_tensor_comes(device):
    ex = compiled(INDEPENDENT["write to a copy"], "contiguous", device)
    x = LAYOUTS["reversed"](memory := torch.arange(96.0, device=device))
    broadcast = torch.ones((), device=device).expand(2, 3, 4)
    assert_same(ex(broadcast), broadcast + 1)
    assert_same(ex(x=x), x + 1)
    ex.set_input_zero_copy(x=x)
    for _ in range(2):
        memory.neg_()
        ex.run()
        assert_same(ex.get_output(0), x + 1)
    assert memory.tolist() == list(range(96))


def test_only_a_source_that_could_depend_on_layout_is_traced_again(monkeypatch):
    def source(x):
        y = x.contiguous().flatten(1) @ torch.ones(12, 4)
        y.reshape(-1).add_(1)
        return (x * 2).reshape(-1).relu_(), y.contiguous().relu_() * y.stride(0)

    traces, trace = [], premises.trace
    monkeypatch.setattr(premises, "trace", lambda *args: traces.append(args) or trace(*args))
    premises.capture(source, (torch.ones(4, 3, 2).permute(2, 1, 0),), None, ())
    assert len(traces) == 1


def test_the_rule_holds_for_every_way_in_and_every_copy(device, tmp_path):
    ex = compiled(zeroes_if_contiguous, "reversed", device)
    x, other = (LAYOUTS[name](torch.ones(96, device=device)) for name in ("reversed", "contiguous"))
    ex.set_input(x=x)
    ex.save(tmp_path / "program.tx")
    ex.program.source.save(tmp_path / "graph.json")
    unpickled = pickle.loads(pickle.dumps(ex))
    unpickled.run()
    assert unpickled.get_output(0).item() == 24 and ex.benchmark(repeat=1, number=1, end_to_end=True)
    files = tx.load(tmp_path / "program.tx", device), tx.compile(tmp_path / "graph.json", device=device)
    for each in (ex, ex.clone(), unpickled, *files):
        assert each(x).item() == 24
        each.set_input_zero_copy(x=other)
        for call in (partial(each, other), partial(each, x=other), partial(each.run, x=other), each.run):
            with pytest.raises(tx.BindingError, match="through `contiguous`"):
                call()
    with pytest.raises(tx.BindingError, match="layout"):
        ex(np.ones((2, 3, 4), np.float32))


def test_layouts_are_told_apart_at_any_size(device):
    n = torch.export.Dim("n", max=16)
    example, branching = torch.ones(3, 4, device=device).T, DEPENDENT["is_contiguous"]
    ex = tx.compile(branching, (example,), dynamic_shapes=({0: n},), device=device)
    x = torch.randn(3, 7, device=device).T
    assert_same(ex(x), x * 3)
    with pytest.raises(tx.BindingError, match="layout"):
        ex(x.contiguous())
    for source in (makes_contiguous, INDEPENDENT["write to a copy"]):
        ex = tx.compile(source, (example,), dynamic_shapes=({0: n},), device=device)
        assert_same(ex(x), source(x))


def writes_to_a_slice_of_zeros(x):
    y = torch.zeros(x.shape, device=x.device)
    y[:, :4].contiguous().add_(1)
    return y + x


@pytest.mark.parametrize(
    ("source", "axis", "edge"),
    [
        (lambda x: x.T.contiguous().add_(1) * 1, 0, 1),
        (lambda x: x[:, :4].reshape(-1).add_(1) * 1, 0, 1),
        (lambda x: x[:, :4].reshape(-1).add_(1) * 1, 1, 4),
        (lambda x: x[:, 0].contiguous().add_(1) * 1, 0, 1),
        (lambda x: x * 2 if x[:, :4].is_contiguous() else x * 3, 1, 4),
        (writes_to_a_slice_of_zeros, 1, 4),
    ],
)
def test_a_size_at_which_a_gap_closes_is_never_wrong(source, axis, edge, device):
    x = torch.zeros(8, 8, device=device)
    ex = tx.compile(
        source, (x,), dynamic_shapes=({axis: torch.export.Dim("n", min=edge, max=16)},), device=device
    )
    for size in (edge + 1, edge):
        mine, eager = (x.narrow(axis, 0, size).clone(memory_format=torch.contiguous_format) for _ in range(2))
        try:
            assert_same((ex(mine), mine), (source(eager), eager))
        except tx.Error:
            assert size == edge and not mine.any()


def test_the_inputs_that_a_source_compares_both_count(device):
    def source(a, b, c):
        return a + b + c if a.stride() == b.stride() else a - b + c

    a, b, c = torch.randn(3, 2, 2, device=device)
    ex = tx.compile(source, (a, b, c), device=device)
    assert_same(ex(a, b, c.T), source(a, b, c.T))
    with pytest.raises(tx.BindingError, match="input 'b'"):
        ex(a, b.T, c)


@pytest.mark.parametrize(
    "source", [lambda x: x + x.storage_offset(), lambda x: x.as_strided((4,), (1,), 0) * 1]
)
def test_an_offset_that_the_source_reads_is_checked_at_each_call(source, device):
    memory = torch.arange(8.0, device=device)
    ex = tx.compile(source, (memory[:4],), device=device)
    assert_same(ex(memory[:4]), memory[:4])
    with pytest.raises(tx.BindingError, match="offset 4"):
        ex(memory[4:])


@pytest.mark.parametrize("layout", ["contiguous", "reversed"])
def test_an_exported_program_keeps_the_layout_that_it_depends_on(layout, device):
    class Module(torch.nn.Module):
        def forward(self, x):
            return reads_copy_after_write(x)

    program = torch.export.export(Module(), (LAYOUTS[layout](torch.zeros(96)),))
    assert served(tx.compile(program, device=device), reads_copy_after_write, device) == [layout]


def test_a_source_that_needs_its_examples_strides_compiles(device):
    def source(x):
        return x.permute(2, 1, 0).view(-1) * 2

    ex = compiled(source, "reversed", device)
    assert_same(outcome(ex, "reversed", device), outcome(source, "reversed", "cpu"))


@pytest.mark.gpu
def test_scaled_mm_takes_its_column_major_example():
    def source(a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)

    a, b = (torch.randint(-3, 4, shape).to(torch.float8_e4m3fn) for shape in ((16, 32), (16, 32)))
    example = a.cuda(), b.cuda().T, torch.tensor(2.0).cuda()
    assert_same(tx.compile(source, example)(*example), a.float() @ b.float().T * 4)


def test_a_harmless_question_leaves_a_size_of_one_served_also_in_a_file(device, tmp_path):
    def source(x):
        return makes_contiguous(x.T)

    shapes = ({0: torch.export.Dim("n", max=16)},)
    tx.compile(source, (torch.ones(4, 3),), dynamic_shapes=shapes, device=device).save(
        tmp_path / "program.tx"
    )
    x = torch.randn(1, 3)
    assert_same(tx.load(tmp_path / "program.tx", device)(x), source(x))
