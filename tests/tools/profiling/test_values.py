import numpy as np
import pytest
import torch

import tritonexec as tx
from tests.program.devices.graphs import add_sub, mapping_for, scattered
from tests.runtime.graphs import Placement, compiled, same
from tests.tools.profiling.graphs import cache_of_two, mlp, shaped_by_a_value
from tritonexec.ir.primitives.reference import walk
from tritonexec.ir.printer import node_names

ONES = torch.ones(4)


@pytest.mark.core
def test_a_value_that_fusion_removed(on):
    ex = compiled(on, lambda g, x: {"c": (x + 1).named("a").log().named("b") * 2}, x=[2])
    x = torch.tensor([-2.0, 1.0])
    ex.run(x=x)
    assert len(ex.plan.launches) == 1
    assert same(ex.debug_get_output("a"), x + 1) and same(ex.debug_get_output("x"), x)
    b = ex.debug_get_output("b", np.zeros(2, np.float32))
    np.testing.assert_allclose(b, [np.nan, np.log(2)], rtol=1e-6)
    with pytest.raises(tx.BindingError, match="float32"):
        ex.debug_get_output("c", torch.zeros(3))
    ex.run(x=x.abs())
    assert same(ex.get_output("c"), (x.abs() + 1).log() * 2) and len(ex.program.plans) == 1


def test_values_that_passes_folded_away(device):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 1), torch.nn.BatchNorm2d(3), torch.nn.ReLU()).eval()
    model[1].running_mean.normal_()
    x = torch.randn(1, 2, 4, 4)
    ex = tx.compile(model, (x,), device=device)
    ex.set_input(0, x)
    with torch.no_grad():
        assert same(ex.debug_get_output("conv2d"), model[0](x))
        assert same(ex.debug_get_output("batch_norm"), model[:2](x))
        assert same(ex.debug_get_output("0.weight"), model[0].weight)


def test_state_is_read_and_not_advanced(on):
    ex = compiled(on, cache_of_two, x=[4])
    ex.run(x=ONES)
    ex.set_input(x=2 * ONES)
    assert same(ex.debug_get_output("written"), torch.stack([ONES, 2 * ONES]))
    ex.debug_get_output("position").zero_()
    assert same(ex.state["position"], torch.tensor([1]))
    ex.run()
    assert same(ex.get_output(0), 3 * ONES)


@pytest.mark.parametrize("seed", range(3))
def test_every_printed_name_on_several_devices_and_dynamic_sizes(device, seed):
    graph, _ = scattered(seed)
    ex = tx.compile(graph, device=device, devices=mapping_for(graph, (device, "cpu:1", "cpu")))
    x, y = torch.randn(2, 3, 4)
    ex.set_input(x=x, y=y)
    names = node_names(graph)
    for node, value in walk(graph, [x, y]):
        assert same(ex.debug_get_output(names[node]), value)
    assert ex.check().ok


def test_a_gpu_and_the_host(gpu):
    ex = tx.compile(add_sub(), device="cuda:0", devices={"second": "cpu"})
    ex.set_input(A=ONES, B=ONES, C=5 * ONES)
    assert same(ex.debug_get_output("sub"), -3 * ONES) and ex.check().ok


def test_onnx_values_go_by_their_own_names(device):
    ex, x = shaped_by_a_value(device), torch.randn(12)
    for shape in ([3, 4], [2, 6]):
        ex.set_input(x=x, shape=torch.tensor(shape))
        assert same(ex.debug_get_output("squares"), x.square().view(shape)) and ex.check().ok
    with pytest.raises(tx.BindingError, match="squares"):
        ex.debug_get_output("sqares")


def test_an_op_with_several_results_lists_them(device):
    ex = compiled(Placement(device), lambda g, x: x.split([1, 3])[1].sum() + sum(x.aminmax()), x=[4])
    ex.set_input(x=torch.tensor([4.0, 1, 2, 3]))
    with pytest.raises(tx.BindingError, match="several results") as error:
        ex.debug_get_output("aminmax")
    names = str(error.value).split("'")[3::2]
    assert sorted(ex.debug_get_output(name).item() for name in names) == [1, 4]


def test_an_unknown_name_lists_the_near_ones(device):
    ex = compiled(Placement(device), mlp, x=[8, 16])
    with pytest.raises(tx.BindingError, match="input 'x'"):
        ex.debug_get_output("product")
    ex.set_input(x=torch.ones(8, 16))
    with pytest.raises(tx.BindingError, match=r"'prodcut'; the nearest are \['product'"):
        ex.debug_get_output("prodcut")
    with pytest.raises(tx.BindingError, match="name"):
        ex.debug_get_output(3)


def test_a_loaded_executor_can_be_inspected(device, tmp_path):
    compiled(Placement(device), mlp, x=[8, 16]).save(tmp_path / "mlp.tx")
    ex, x = tx.load(tmp_path / "mlp.tx", device), torch.randn(8, 16) / 8
    assert ex.check(x=x).ok and len(ex.profile().calls) >= 2
    assert same(ex.debug_get_output("grown"), (x @ ex.debug_get_output("w").cpu()).exp())
