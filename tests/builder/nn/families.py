"""The calls to compare with eager torch, by family: awkward sizes, NaN, empty tensors and rank 0."""

from math import inf, nan

import torch

from tests.builder.nn.cases import case, flags, integers, normal, with_values

x = normal(3, 5, 7)
odd = with_values(normal(6, 11), nan, inf, -inf)
ties = integers(0, 4, 5, 9).float()
scalar, empty = normal(), normal(3, 0)

REDUCTIONS = [
    case("sum", x, (0, 2), keepdim=True),
    case("mean", x, -1),
    case("amax", odd, 1),
    case("max", ties, 1),
    case("prod", x, 1),
    case("var_mean", x + 100, (1, 2), correction=0),
    case("argmin", odd, 0),
    case("logsumexp", x, 1),
    case("vector_norm", x, 2, -1),
    case("sum", x),
    case("sum", x, ()),
    case("sum", scalar, 0),
    case("sum", empty, 1),
    case("sum", empty, 0),
    case("sum", flags(4, 5), 0),
    case("sum", integers(-100, 100, 4, 50, dtype=torch.int8), 1),
    case("sum", integers(-100, 100, 4, 50, dtype=torch.int8), 1, dtype=torch.int8),
    case("nansum", with_values(normal(4, 9), nan), 1),
    case("mean", empty, 1),
    case("mean", integers(0, 9, 4, 5), 1, dtype=torch.float64),
    case("prod", integers(-3, 4, 4, 5, dtype=torch.int32)),
    case("prod", empty, 1),
    case("count_nonzero", ties, 1),
    case("amin", odd, 0, True),
    case("amax", integers(-128, 0, 4, 5, dtype=torch.int8), (0, 1)),
    case("aminmax", x, dim=1),
    case("max", odd),
    case("max", x, normal(7)),
    case("min", odd, 1, keepdim=True),
    case("min", scalar, 0),
    case("argmax", ties),
    case("argmax", odd, keepdim=True),
    case("argmax", scalar),
    case("any", ties > 2, 1),
    case("any", empty, 1),
    case("all", ties, (0, 1), True),
    case("all", ties, ()),
    case("all", integers(0, 9, 4, 5, dtype=torch.uint8), 0),
    case("var", x, 1, False),
    case("var", x, False),
    case("var", x, 0, correction=3.5),
    case("std", x, (0, 1), keepdim=True),
    case("std_mean", x),
    case("logsumexp", odd, 1, True),
    case("logsumexp", torch.full((2, 3), -inf), 1),
    case("logsumexp", empty, 1),
    *(case("vector_norm", x, order, 1) for order in (0, 1, 3, -0.5, inf, -inf)),
    case("norm", x),
]

ORDERINGS = [
    case("cumsum", x, 1),
    case("cumprod", x, -1),
    case("topk", normal(4, 37), 5),
    case("sort", ties, dim=0, descending=True, stable=True),
    case("cumsum", flags(3, 70), 1),
    case("cumsum", odd, 1),
    case("cumsum", scalar, 0),
    case("cumsum", empty, 1),
    case("topk", x, 2, 1, False),
    case("topk", x, 0),
    case("sort", odd, stable=True),
    case("sort", scalar),
    case("argsort", odd, dim=1, descending=True, stable=True),
    case("argsort", integers(-5, 5, 3, 20, dtype=torch.int16), stable=True),
]

image = normal(2, 6, 7, 5)
masked = normal(3, 9).index_fill(0, torch.tensor(1), -inf).index_fill(1, torch.tensor(4), -inf)

NORMS = [
    case("softmax", x * 30, -1),
    case("log_softmax", x * 30, 1),
    case("layer_norm", x, (7,), normal(7), normal(7)),
    case("rms_norm", x, (5, 7), normal(5, 7), 1e-6),
    case("group_norm", image, 3, normal(6), normal(6)),
    case("batch_norm", image, normal(6), normal(6).abs(), normal(6), normal(6)),
    case("instance_norm", image, weight=normal(6)),
    case("softmax", masked, 1),
    case("softmax", odd, 0),
    case("softmax", scalar, 0),
    case("softmax", empty, 0),
    case("softmax", empty, 1),
    case("log_softmax", masked, 1),
    case("safe_softmax", masked, 1),
    case("normalize", x, dim=2),
    case("layer_norm", x, (5, 7), None, normal(5, 7), 0.1),
    case("layer_norm", odd, (11,)),
    case("layer_norm", normal(0, 4), (4,)),
    case("native_layer_norm", x, (7,), normal(7), None, 1e-5),
    case("rms_norm", x * 1e-3, (7,)),
    case("group_norm", normal(3, 8), 2),
    case("batch_norm", image, None, None, normal(6), None, training=True),
    case("batch_norm", normal(4, 6), normal(6), normal(6).abs()),
    case("instance_norm", image, normal(6), normal(6).abs(), use_input_stats=False),
]

PRODUCTS = [
    case("linear", normal(2, 9, 37), normal(21, 37), normal(21)),
    case("linear", normal(1, 70), normal(19, 70)),
    case("matmul", normal(2, 1, 5, 7), normal(3, 7, 4)),
    case("addmm", normal(5, 4), normal(5, 18), normal(18, 4), beta=0.5, alpha=-2),
    case("einsum", "bhld,bhsd->bhls", normal(2, 3, 4, 5), normal(2, 3, 6, 5)),
    case("matmul", normal(7), normal(7)),
    case("matmul", normal(7), normal(2, 7, 3)),
    case("matmul", x, normal(7)),
    case("matmul", normal(4, 5), x),
    case("matmul", normal(4, 5), normal(1, 1, 5, 3)),
    case("matmul", empty, normal(0, 4)),
    case("matmul", normal(0, 3), normal(3, 4)),
    case("matmul", integers(-9, 9, 4, 5), integers(-9, 9, 5, 3)),
    case("mm", odd, normal(11, 3)),
    case("bmm", x, normal(3, 7, 1)),
    case("mv", normal(4, 5), normal(5)),
    case("dot", normal(5), normal(5)),
    case("outer", normal(4), normal(5)),
    case("addmv", normal(4), normal(4, 5), normal(5), alpha=2),
    case("addmm", normal(1, 4), normal(5, 6), normal(6, 4)),
    case("addmm", scalar, normal(5, 6), normal(6, 4)),
    case("addmm", normal(5, 1), normal(5, 6), normal(6, 4)),
    case("addmm", torch.full((4,), nan), normal(5, 6), normal(6, 4), beta=0),
    case("baddbmm", normal(2), x, normal(3, 7, 2)),
    case("baddbmm", normal(3, 1, 2), x, normal(3, 7, 2), alpha=0.3),
    case("linear", x, normal(7)),
    case("einsum", "ii", normal(4, 4)),
    case("einsum", "ij->i", integers(0, 100, 2, 9, dtype=torch.int8)),
    case("addmv", integers(-9, 9, 4), integers(-9, 9, 4, 5), integers(-9, 9, 5), alpha=2.5),
    case("einsum", "...ii->...i", normal(2, 4, 4)),
    case("einsum", "bA", normal(2, 4)),
    case("einsum", "i,j", normal(2), normal(3)),
    case("einsum", "ij,ij->", normal(2, 3), normal(2, 1)),
    case("einsum", "ij,jk,kl->li", [normal(2, 3), normal(3, 4), normal(4, 5)]),
    case("einsum", "...ij, ...jk", normal(2, 1, 3, 4), normal(5, 4, 2)),
    case("einsum", "a...,a...->a", normal(2, 3, 4), normal(2, 4)),
    case("einsum", "bn,anm,bm->ba", normal(2, 5), normal(3, 5, 4), normal(2, 4)),
    case("einsum", "ij,jk->ik", empty, normal(0, 2)),
]


def attention(length, keys, size, *args, heads=(2, 2), value_size=None, **kwargs):
    q, k = normal(2, heads[0], length, size), normal(2, heads[1], keys, size)
    return case(
        "scaled_dot_product_attention", q, k, normal(*k.shape[:-1], value_size or size), *args, **kwargs
    )


ATTENTION = [
    attention(19, 19, 16, is_causal=True),
    attention(5, 37, 24, flags(2, 1, 5, 37) & (torch.arange(5) != 2)[:, None]),
    attention(1, 50, 8, flags(1, 50), heads=(6, 2), enable_gqa=True),
    attention(7, 9, 3, normal(7, 9), value_size=20, scale=0.7),
    attention(4, 9, 8, is_causal=True),
    attention(9, 4, 8, is_causal=True),
    attention(3, 9, 1, masked),
    attention(3, 5, 80, torch.full((3, 5), torch.finfo(torch.float32).min)),
    attention(6, 6, 8, heads=(4, 1)),
    attention(6, 6, 8, heads=(4, 2), enable_gqa=True, is_causal=True),
    attention(0, 5, 8),
    attention(3, 0, 8),
    case("scaled_dot_product_attention", normal(4, 8), normal(5, 8), normal(5, 8)),
    case("scaled_dot_product_attention", normal(2, 2, 3, 4, 8), normal(3, 5, 8), normal(3, 5, 8)),
]

line, volume = normal(2, 4, 17), normal(1, 2, 5, 6, 4)

CONVOLUTIONS = [
    case("conv2d", image, normal(5, 6, 3, 3), normal(5), padding=1),
    case("conv2d", image, normal(4, 3, 3, 2), normal(4), (2, 1), (2, 0), (1, 2), 2),
    case("conv2d", image, normal(6, 1, 3, 3), normal(6), padding=1, groups=6),
    case("conv1d", line, normal(3, 4, 4), padding="same", dilation=3),
    case("conv_transpose2d", image, normal(6, 2, 4, 3), normal(4), 2, 1, (0, 1), 2),
    case("conv2d", image, normal(3, 6, 1, 1), stride=2),
    case("conv2d", image, normal(12, 1, 2, 2), padding="valid", groups=6),
    case("conv2d", normal(3, 13, 13), normal(4, 3, 7, 7), stride=2, padding=3),
    case("conv2d", normal(0, 2, 4, 4), normal(3, 2, 3, 3)),
    case("conv1d", with_values(normal(1, 1, 16), nan), normal(2, 1, 2), padding=3),
    case("conv3d", volume, normal(3, 2, 2, 3, 1), normal(3), (1, 2, 3), 1),
    case("conv_transpose1d", line, normal(4, 3, 6), normal(3), 3, 4, 2),
    case("conv_transpose1d", line, normal(4, 1, 3), None, 2, 1, 0, 4, 2),
    case("conv_transpose1d", line, normal(4, 2, 2), normal(2), 5, 0, 4),
    case("conv_transpose1d", normal(4, 6), normal(4, 2, 3), padding=3, dilation=2),
    case("conv_transpose1d", with_values(normal(1, 1, 16), nan), normal(1, 2, 3), stride=2),
    case("conv_transpose3d", volume, normal(2, 2, 2, 2, 2), stride=2),
]

plane = normal(2, 3, 9, 8)
odd_plane = with_values(integers(0, 3, 1, 2, 9, 8).float(), nan, -inf)

POOLING = [
    case("max_pool2d", plane, 3, 2, 1),
    case("avg_pool2d", plane, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    case("adaptive_avg_pool2d", plane, 1),
    case("adaptive_avg_pool2d", plane, (4, 5)),
    case("max_pool2d", odd_plane, (3, 2), 2, 1, (1, 2), True, True),
    case("max_pool1d", torch.full((1, 7), -inf), 3, 2, 1, return_indices=True),
    case("max_pool1d", line, 2, 2, 1, ceil_mode=True),
    case("max_pool2d", integers(-128, 0, 1, 2, 5, 5, dtype=torch.int8), 2, padding=1),
    case("max_pool3d", volume, 2, return_indices=True),
    case("avg_pool1d", line, 4, 3, 2, ceil_mode=True),
    case("avg_pool2d", odd_plane, 2),
    case("avg_pool2d", normal(3, 9, 8), 3, 1, 1, divisor_override=2),
    case("avg_pool2d", integers(-9, 9, 1, 2, 5, 5), 2),
    case("avg_pool2d", normal(0, 2, 4, 4), 2),
    case("adaptive_avg_pool1d", line, 23),
    case("adaptive_avg_pool2d", odd_plane, (None, 3)),
    case("adaptive_max_pool2d", odd_plane, (4, 4), return_indices=True),
    case("adaptive_max_pool3d", volume, (2, 4, 7)),
]

RESIZES = [
    case("interpolate", plane, scale_factor=2),
    case("interpolate", plane, (5, 13), mode="nearest-exact"),
    case("interpolate", plane, (14, 5), mode="bilinear"),
    case("interpolate", plane, scale_factor=1.7, mode="bicubic"),
    case("interpolate", plane, (7, 19)),
    case("interpolate", plane, scale_factor=(0.6, 2.3)),
    case("interpolate", plane, scale_factor=(0.6, 2.3), recompute_scale_factor=True),
    case(
        "interpolate", integers(0, 255, 1, 2, 3, 4, dtype=torch.uint8), scale_factor=3, mode="nearest-exact"
    ),
    case("interpolate", line, scale_factor=41),
    case("interpolate", line, 40, mode="linear", align_corners=True),
    case("interpolate", plane, (1, 8), mode="bilinear", align_corners=True),
    case("interpolate", plane, scale_factor=(2.3, 0.4), mode="bilinear"),
    case("interpolate", plane, (12, 3), mode="bicubic", align_corners=True),
    case("interpolate", volume, (7, 3, 8), mode="trilinear"),
    case("interpolate", plane, (4, 3), mode="area"),
    case("interpolate", plane, (4, 11), mode="bilinear", antialias=True),
    case("interpolate", plane, scale_factor=0.4, mode="bicubic", antialias=True),
]

rows, columns = integers(-3, 3, 4, 1), integers(-7, 7, 2)
places, distinct = integers(0, 5, 2, 9, 6), normal(3, 5, 7).argsort(1)[:, :2]

INDEXING = [
    case("embedding", integers(0, 11, 2, 5), normal(11, 6)),
    case("gather", x, 1, places),
    case("index", x, [rows, None, columns]),
    case("index_copy", x, 1, torch.tensor([4, 0]), normal(3, 2, 7)),
    case("index_put", x, [flags(3, 5)], scalar),
    case("scatter", x, 1, distinct, normal(4, 3, 8)),
    case("embedding", torch.tensor(3, dtype=torch.int32), normal(11, 6)),
    case("embedding", integers(0, 11, 0), normal(11, 6)),
    case("gather", scalar, 0, torch.tensor([0, 0])),
    case("index_select", x, -1, integers(0, 7, 9, dtype=torch.int32)),
    case("index_select", x, 1, torch.tensor(2)),
    case("index_select", scalar, 0, torch.tensor([0])),
    case("take", x, integers(-105, 105, 2, 3)),
    case("take_along_dim", x, integers(0, 5, 1, 4, 7), 1),
    case("take_along_dim", x, integers(0, 105, 2, 2)),
    case("index", x, [None, rows, columns]),
    case("index", x, [None, rows]),
    case("index", image, [None, rows, None, torch.tensor(-1)]),
    case("one_hot", integers(0, 5, 2, 3), 5),
    case("index_put", x, [torch.tensor([-1, 0]), None, torch.tensor([2, -3])], normal(1, 5)),
    case("index_put", x, [None, rows], normal(7), True),
    case("index_put", x, [None, flags(5)], normal(3, 1, 7), True),
    case("index_put", flags(6), [integers(0, 6, 9)], flags(9), True),
    case("index_copy", x, 0, integers(0, 3, 0), normal(0, 5, 7)),
    case("index_add", x, 2, integers(0, 7, 12), normal(3, 5, 12), alpha=0.5),
    case("index_fill", x, 1, torch.tensor([-1, 2]), 7.0),
    case("index_reduce", x, 0, integers(0, 2, 4), normal(4, 5, 7), "amax", include_self=False),
    case("scatter", x, 1, places, 2.5),
    case("scatter", x, 1, places, value=2, reduce="multiply"),
    case("scatter_add", x, 1, places, normal(2, 9, 6)),
    case("scatter_reduce", x, 1, places, normal(2, 9, 6), "mean", include_self=False),
    case("scatter_reduce", x, 1, places, with_values(normal(2, 9, 6), nan), "amin"),
    case("scatter_reduce", integers(-9, 9, 3, 5, 7), 1, places, integers(-9, 9, 2, 9, 6), "mean"),
]

# Each family starts with this many everyday calls, which are also tried in other dtypes and tiles.
FAMILIES = {
    "reductions": (REDUCTIONS, 9),
    "orderings": (ORDERINGS, 4),
    "norms": (NORMS, 7),
    "products": (PRODUCTS, 5),
    "attention": (ATTENTION, 4),
    "convolutions": (CONVOLUTIONS, 5),
    "pooling": (POOLING, 4),
    "resizes": (RESIZES, 4),
    "indexing": (INDEXING, 6),
}
