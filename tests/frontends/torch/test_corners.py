"""Ops at their special values, and rules that must hold for a dynamic size as for a static one."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import tritonexec as tx
from tests.frontends.torch.checks import assert_same, check_calls, on
from tritonexec.dynamo import backend

SPECIAL = torch.tensor([-math.inf, -0.0, 0.0, -2.0, 4.0, math.inf, math.nan])


def check(source, calls, device, dynamic_shapes=None, **tolerances):
    ex = tx.compile(source, calls[0], dynamic_shapes=dynamic_shapes, device=device)
    check_calls(ex, source, calls, device, **tolerances)
    return ex


@pytest.mark.parametrize(
    ("mode", "rank", "options"),
    [
        ("linear", 1, {}),
        ("linear", 1, {"align_corners": True}),
        ("bilinear", 2, {}),
        ("bicubic", 2, {}),
        ("trilinear", 3, {}),
        ("nearest", 1, {}),
        ("nearest-exact", 2, {}),
        ("bilinear", 2, {"antialias": True}),
        ("bicubic", 2, {"antialias": True, "align_corners": True}),
    ],
)
def test_a_scale_factor_that_keeps_some_sizes(device, mode, rank, options):
    def resize(x):
        return F.interpolate(x, scale_factor=1.2, mode=mode, **options)

    calls = [(torch.randn(1, 1, *sizes[:rank]),) for sizes in [(6, 7, 5), (2, 3, 4), (4, 11, 2), (10, 3, 5)]]
    check(resize, calls, device, [dict.fromkeys(range(2, 2 + rank), Dim.DYNAMIC)], rtol=1e-4, atol=1e-5)


def test_an_image_that_keeps_both_sizes_is_copied(device):
    """Where only one size stays, torch's kernels for the CPU and for a GPU disagree."""
    calls = [(torch.randn(1, 1, *sizes),) for sizes in [(6, 7), (2, 4), (10, 5)]]
    check(lambda x: F.interpolate(x, scale_factor=1.2), calls, device, [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}])


def test_no_nan_spreads_along_an_axis_that_keeps_its_size(device):
    def resize(x):
        return F.interpolate(x, 4, mode="linear")

    x = torch.tensor([[[1.0, math.nan, 2.0, 3.0]]])
    check(resize, [(torch.randn(1, 1, 6),), (x,)], device, [{2: Dim.DYNAMIC}])


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_from_a_dynamic_size(device, mode):
    def resize(x):
        return F.interpolate(x, (4, 5), mode=mode, antialias=True)

    calls = [(torch.randn(1, 2, *sizes),) for sizes in [(9, 7), (4, 5), (2, 23), (17, 3)]]
    check(resize, calls, device, [{2: Dim.DYNAMIC, 3: Dim.DYNAMIC}], rtol=1e-4, atol=1e-5)


def test_a_beta_of_zero_hides_nan(device):
    def product(x):
        return torch.addmm(x * math.nan, x, x.T @ x, beta=x.shape[0] - 3)

    check(product, [(torch.randn(n, 2),) for n in (5, 3)], device, [{0: Dim.DYNAMIC}])


def test_distances_between_points_on_a_line(device):
    check(lambda x: (torch.cdist(x, x), F.pdist(x)), [(torch.randn(4, 1),)], device)


def sampled_everyhow(modes, paddings):
    ways = list(itertools.product(modes, paddings, (False, True)))
    return lambda x, grid: [F.grid_sample(x, grid, *way) for way in ways]


def grid_of(*points):
    """Each point on each axis of an image in turn."""
    return torch.tensor([[[(each, 0.25) for each in points], [(-0.5, each) for each in points]]])


def test_an_image_sampled_at_nan_and_infinities(device):
    source = sampled_everyhow(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection"))
    check(source, [(torch.randn(1, 1, 3, 4), grid_of(math.nan, math.inf, -math.inf))], device)


def test_a_volume_sampled_at_nan_and_infinities(device):
    x = torch.randn(1, 1, 2, 3, 4)
    grid, first = (F.pad(grid_of(*at), (0, 1))[None] for at in [(math.nan, math.inf), (-1.0, 1.0)])
    check(sampled_everyhow(("bilinear", "nearest"), ["zeros"]), [(x, grid)], device)
    # Torch's documentation and its GPU kernel read NaN as -1. Its CPU kernel for volumes reads it as 1.
    source = sampled_everyhow(("bilinear", "nearest"), ["border"])
    assert_same(tx.compile(source, (x, grid), device=device)(*on(device, (x, grid))), source(x, first))


def assert_same_bits(actual, expected):
    assert_same(actual, expected)
    assert_same(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_number_is_a_root_and_a_tensor_is_a_power(device, exponent):
    def powers(x, a):
        return torch.stack([x**exponent, x ** (exponent * 7 / x.shape[0]), x**a, x ** (x * 0 + a)])

    inputs = SPECIAL, torch.tensor(exponent)
    ex = tx.compile(powers, inputs, dynamic_shapes=[{0: Dim.AUTO}, None], device=device)
    assert_same_bits(ex(*on(device, inputs)), powers(*inputs))


def test_an_exponent_that_changes_under_torch_compile(device):
    power = torch.compile(lambda x, a: x**a, backend=backend)
    for exponent in (1.5, 2.5, 0.5, -0.5, -1.0):
        assert_same_bits(power(SPECIAL.to(device), exponent), SPECIAL**exponent)


def masks(*rows):
    return tuple(torch.tensor(row).bool() for row in rows)


def fill(x, rows, columns):
    x[rows, columns] = 7
    return x


def test_a_mask_broadcasts_with_other_indices(device):
    def assign(x, rows, columns):
        x[rows, columns] = torch.arange(2.0, device=x.device)
        return x

    rows = torch.tensor([1, 0])
    calls = [(torch.randn(2, 3), rows, mask) for mask in masks([1, 0, 1], [0, 1, 1], [0, 1, 0])]
    for source in (assign, fill):
        ex = check(source, calls, device)
    with pytest.raises(tx.Error, match="do not match the other indices"):
        ex(*on(device, (torch.randn(2, 3), rows, *masks([1, 1, 1]))))
        ex.synchronize()


def test_a_mask_is_read_beside_other_indices(device):
    calls = [
        (torch.randn(2, 3), torch.tensor([1, 0]), mask) for mask in masks([1, 0, 1], [0, 1, 1], [0, 1, 0])
    ]
    check(lambda x, rows, columns: x[rows, columns], calls, device)


def test_masks_broadcast_with_each_other(device):
    pairs = ([1, 0, 1], [0, 1, 1]), ([0, 1, 0], [1, 1, 1]), ([1, 1, 0], [0, 0, 1]), ([0, 0, 0], [0, 0, 0])
    calls = [(torch.randn(3, 3), *masks(*pair)) for pair in pairs]
    check(fill, calls, device)
    check(lambda x, rows, columns: x[rows, columns], calls[::2], device)


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.float64)])
def test_results_that_keep_the_dtype_of_one_operand(device, dtypes):
    def mixed(x, y):
        drawn = torch.normal(x, y * 0), torch.normal(std=x * 0, mean=y), torch.normal(1.0, x * 0)
        return *drawn, drawn[0] * 2, F.huber_loss(x, y), F.soft_margin_loss(x, y), torch.addr(y[0], x, x)

    check(mixed, [tuple(torch.rand(5).to(dtype) for dtype in dtypes)], device)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_in_a_dynamic_batch(device, mode):
    bag, both = nn.EmbeddingBag(9, 4, mode=mode, padding_idx=2), {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    check(bag, [(torch.randint(9, shape),) for shape in [(3, 4), (5, 2), (1, 7)]], device, [both])
    ragged = [(torch.randint(9, (n,)), torch.tensor(at)) for n, at in [(7, [0, 2, 5]), (9, [0, 0, 3, 4, 9])]]
    check(bag, ragged, device, [{0: Dim.DYNAMIC}] * 2)


def test_a_search_among_a_dynamic_number_of_edges(device):
    calls = [(torch.randn(n).sort().values, torch.randn(9)) for n in (5, 1, 8, 70)]
    for length in (Dim.DYNAMIC, Dim("n", min=1, max=70)):
        check(torch.searchsorted, calls, device, [{0: length}, None])


def test_a_decomposition_that_asks_for_plain_sizes(device):
    """These fix some sizes, and then read them in a way that dynamic sizes do not allow."""
    check(torch.kron, [(torch.randn(2, 3), torch.randn(4, 5))], device, [{0: Dim.AUTO}, None])
