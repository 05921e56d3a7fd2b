"""The composites' graphs, evaluated op by op, against eager torch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

import tritonexec as tx
from tests.builder.nn.cases import build, case, check, flags, integers, normal
from tests.builder.nn.families import FAMILIES
from tritonexec.builder.convolution import convolve, convolve_transposed
from tritonexec.builder.pooling import pool_average
from tritonexec.ir.primitives import Gather, Matmul
from tritonexec.ir.primitives.reference import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_call_matches_eager(family):
    check(FAMILIES[family][0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("family", FAMILIES)
def test_other_float_types(family, dtype):
    cases, everyday = FAMILIES[family]
    check(cases[:everyday], dtype=dtype)


def check_if_valid(call):
    try:
        assume(call.eager()[0].numel())
    except RuntimeError:
        assume(False)
    check([call])


small, amounts = st.integers(1, 4), st.integers(0, 3)


@given(st.integers(1, 12), small, small, amounts, small, st.integers(1, 2), amounts)
def test_any_convolution(length, size, stride, padding, dilation, groups, extra):
    x, weight, bias = normal(2, 2 * groups, length), normal(2 * groups, 2, size), normal(2 * groups)
    check_if_valid(
        case("conv_transpose1d", x, weight, bias, stride, padding, extra % stride, groups, dilation)
    )
    check_if_valid(case("conv1d", x, weight, bias, stride, padding, dilation, groups))


@given(st.integers(1, 12), small, small, amounts, small, st.booleans(), st.booleans())
def test_any_pooling(length, size, stride, padding, dilation, ceil_mode, include_pad):
    x, padding = normal(1, 2, length), min(padding, size // 2)
    check_if_valid(case("avg_pool1d", x, size, stride, padding, ceil_mode, include_pad))
    check_if_valid(case("max_pool1d", x, size, stride, padding, dilation, ceil_mode))


@given(st.integers(1, 60), st.integers(1, 120))
def test_any_pair_of_sizes(old, new):
    x = normal(1, 2, old)
    check(
        [
            *(case("interpolate", x, new, mode=mode) for mode in ("nearest", "nearest-exact", "linear")),
            case("adaptive_avg_pool1d", x, new),
            case("adaptive_max_pool1d", x, new, return_indices=True),
        ]
    )


def test_padding_may_be_uneven_or_negative():
    x, weight = normal(1, 2, 7, 8), normal(2, 2, 2, 4)
    g = tx.GraphBuilder()
    a, w = g.input("x", x.shape), g.constant(weight)
    graph = g.build(
        convolve(a, w, None, 2, [(2, 0), (-1, 3)], 1),
        convolve_transposed(a, w, None, 2, [(3, 0), (-1, 2)], 1),
        pool_average(a, (2, 2), 1, [(1, 0), (0, 1)], divisor=1),
    )
    expected = [
        F.conv2d(F.pad(x, (-1, 3, 2, 0)), weight, stride=2),
        F.pad(F.conv_transpose2d(x, weight, stride=2), (1, -2, -3, 0)),
        F.avg_pool2d(F.pad(x, (0, 1, 1, 0)), 2, 1, divisor_override=1),
    ]
    torch.testing.assert_close(evaluate(graph, [x]), expected)


def test_a_constant_mask_can_index():
    x, mask = normal(3, 4, 5), flags(4, 5)
    g = tx.GraphBuilder()
    graph = g.build(g.input("x", x.shape).index([None, g.constant(mask)]))
    assert torch.equal(evaluate(graph, [x])[0], x[:, mask])


def ops_of(call, kind):
    return [node for node in build([call])[0].nodes if isinstance(node.op, kind)]


def test_a_linear_layer_is_one_flat_product_with_its_bias():
    (node,) = ops_of(case("linear", normal(2, 3, 4), normal(5, 4), normal(5)), Matmul)
    assert [each.type.shape for each in node.inputs] == [(6, 4), (4, 5), (5,)]


def test_a_strided_transposed_convolution_multiplies_no_inserted_zeros():
    (node,) = ops_of(case("conv_transpose2d", normal(1, 3, 5, 5), normal(3, 7, 2, 2), stride=2), Matmul)
    assert [each.type.shape for each in node.inputs] == [(25, 3), (3, 28)]


def test_whole_upscaling_is_a_view():
    assert not ops_of(case("interpolate", normal(1, 2, 3, 4), scale_factor=3), Gather)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (case("sum", normal(2, 3), (1, -1)), tx.GraphError, "twice"),
        (case("mean", integers(0, 2, 3)), tx.GraphError, "float type"),
        (case("argmax", normal(2, 0), 1), tx.GraphError, "not empty"),
        (case("topk", normal(3), 4), tx.GraphError, "4 of 3"),
        (case("layer_norm", normal(2, 3), (2,)), tx.GraphError, "does not end in"),
        (case("group_norm", normal(2, 5), 2), tx.GraphError, "5 channels"),
        (case("batch_norm", normal(2, 1), normal(1), normal(1), training=True), tx.UnsupportedError, "eval"),
        (case("matmul", normal(2, 3), normal(4, 5)), tx.GraphError, "cannot multiply"),
        (case("mm", normal(2, 3), normal(3, 5).half()), tx.GraphError, "float16"),
        (case("einsum", "ij,jk->iz", normal(2, 3), normal(3, 4)), tx.GraphError, "no operand has"),
        (case("einsum", "ij,jk", normal(2, 3), normal(4, 4)), tx.GraphError, "differ in size"),
        (
            case("scaled_dot_product_attention", *normal(3, 2, 4), dropout_p=0.1),
            tx.UnsupportedError,
            "dropout",
        ),
        (case("conv1d", normal(1, 3, 5), normal(2, 2, 1)), tx.GraphError, "cannot convolve"),
        (case("conv1d", normal(1, 2, 2), normal(2, 2, 3)), tx.GraphError, "does not fit"),
        (case("max_pool1d", normal(1, 2, 5), 2, 0), tx.GraphError, "not a valid stride"),
        (case("interpolate", normal(1, 2, 5), 3, mode="bilinear"), tx.GraphError, "no mode"),
        (case("index", normal(3), [flags(2)]), tx.GraphError, "does not fit"),
        (case("index_select", normal(3), 0, normal(2)), tx.GraphError, "cannot index"),
        (case("index_copy", normal(3), 0, integers(0, 3, 2), normal(1)), tx.GraphError, "does not fill"),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_bad_call_names_its_node_and_cause(call, error, message):
    with pytest.raises(error, match=f"node '{call.name}'.*{message}"):
        build([call])


@pytest.mark.parametrize("scale", [0.2, 0.6, 1.1, 1.2, 2.4])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_reads_the_elements_that_torch_does(scale, mode):
    x, g = torch.arange(45.0).view(1, 1, 5, 9), tx.GraphBuilder()
    graph = g.build(g.input("x", x.shape).interpolate(scale_factor=(scale, scale), mode=mode))
    expected = F.interpolate(x, scale_factor=scale, mode=mode)
    assert torch.equal(evaluate(graph, [x])[0], expected)
