"""The `com.microsoft` ops of optimised encoders and language models, against onnxruntime."""

import numpy as np
import pytest

import tritonexec as tx
from tests.frontends.onnx.models import assert_agrees, floats, onnx

helper = onnx.helper


def single(op, inputs, outputs=("y",), **attributes):
    """A model of one node, and the arrays of `inputs` but those that are None."""
    given = {f"x{at}": x for at, x in enumerate(inputs) if x is not None}
    names = [f"x{at}" * (x is not None) for at, x in enumerate(inputs)]
    domain = "" if op == "SimplifiedLayerNormalization" else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, names, outputs, domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in given.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs if name],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), list(given.values())


def ints(*values):
    return np.array(values, np.int32)


X, ROW, THREE = floats(2, 3, 32), floats(32), ("y", "k", "v")
KEEP = ints([1, 1, 1], [1, 1, 0])
TABLES = floats(12, 8), floats(12, 8)[::-1].copy()
QKV = floats(32, 96) / 6, floats(96)
HALF, PAST = floats(2, 3, 16), floats(2, 1, 4, 16)
GROUPS = {"num_heads": 2, "kv_num_heads": 1}


def grouped(past=PAST, last=(6, 4), total=7, rest=(), query=X, **attributes):
    keys = HALF[:, : query.shape[1]].copy()
    inputs = [
        query,
        keys,
        -keys,
        past,
        None if past is None else past * 2,
        ints(*last),
        np.array(total, np.int32),
        *rest,
    ]
    return single("GroupQueryAttention", inputs, THREE, **GROUPS, **attributes)


def sharing(query, last, total, rest=(), **attributes):
    """A layer that reads another's cache, and so has no keys of its own."""
    past, none = floats(len(query), 1, 9, 16), HALF[: len(query), :0]
    inputs = [query.copy(), none, none, past, past * 2, ints(*last), np.array(total, np.int32), *rest]
    return single("GroupQueryAttention", inputs, THREE, **GROUPS, **attributes)


def unidirectional(queries, keys, past=0):
    pasts = [None, None, None, *[floats(1, 2, past, 16)] * 2] if past else []
    inputs = [floats(1, queries, 32), floats(1, keys, 32) * 2, -floats(1, keys, 32), *pasts]
    return single("MultiHeadAttention", inputs, THREE if past else THREE[:1], num_heads=2, unidirectional=1)


def with_open_lengths(model, *positions):
    for at in positions:
        model.graph.input[at].type.tensor_type.shape.dim[1].dim_param = "keys" if at else "queries"
    return model


CASES = {
    "a shared cache and a token": lambda: sharing(X[:, :1], (5, 2), 6, TABLES, do_rotary=1),
    "a shared cache and a padded prompt": lambda: sharing(X, (2, 1), 3, TABLES, do_rotary=1),
    "a shared cache and a later chunk": lambda: sharing(X[:1], (6,), 7, local_window_size=2),
    "one query sees all keys": lambda: unidirectional(1, 4),
    "one query sees all keys and the past": lambda: unidirectional(1, 2, past=3),
    "Gelu": lambda: single("Gelu", [X]),
    "BiasGelu": lambda: single("BiasGelu", [X, ROW]),
    "FastGelu": lambda: single("FastGelu", [X, ROW]),
    "QuickGelu": lambda: single("QuickGelu", [X], alpha=1.0),
    "FusedMatMul": lambda: single("FusedMatMul", [X, X], transB=1, alpha=0.5),
    "simplified": lambda: single("SimplifiedLayerNormalization", [X, ROW]),
    "skip": lambda: single("SkipLayerNormalization", [X, X * 2, ROW, -ROW, ROW * 2], ("y", "", "", "sum")),
    "skip simplified": lambda: single(
        "SkipSimplifiedLayerNormalization", [X, -X / 2, ROW], ("y", "", "", "sum")
    ),
    "embed": lambda: single(
        "EmbedLayerNormalization",
        [KEEP * 3, KEEP, floats(5, 32), floats(4, 32), floats(2, 32), ROW, -ROW, KEEP],
        THREE,
    ),
    "lengths": lambda: single("Attention", [X, *QKV, ints(3, 1)], num_heads=2),
    "ends and starts": lambda: single("Attention", [X, *QKV, ints(3, 2, 1, 0)], num_heads=2, scale=0.1),
    "mask and bias": lambda: single("Attention", [X, *QKV, KEEP, None, floats(2, 2, 3, 3)], num_heads=2),
    "past": lambda: single(
        "Attention", [X, *QKV, None, floats(2, 2, 2, 4, 16)], THREE[:2], num_heads=2, unidirectional=1
    ),
    "cross": lambda: single("MultiHeadAttention", [X[:, :2].copy(), -X, X * 2, QKV[1], KEEP], num_heads=2),
    "cached": lambda: single(
        "MultiHeadAttention",
        [X, -X, X * 2, None, None, None, *[floats(2, 2, 4, 16)] * 2],
        THREE,
        num_heads=2,
        unidirectional=1,
    ),
    "rotary": lambda: single("RotaryEmbedding", [X, KEEP.astype(np.int64) * 5, *TABLES]),
    "partly rotary": lambda: single(
        "RotaryEmbedding", [X, np.array([2]), *TABLES], interleaved=1, num_heads=1, rotary_embedding_dim=16
    ),
    "a padded prompt": lambda: grouped(None, (2, 1), 3, TABLES, do_rotary=1),
    "a token": lambda: grouped(
        last=(4, 2), total=5, query=X[:, :1].copy(), rest=TABLES, do_rotary=1, rotary_interleaved=1
    ),
    "a cache with room": lambda: grouped(
        floats(2, 1, 9, 16), (5, 2), 6, query=X[:, :1].copy(), local_window_size=2
    ),
    "capped": lambda: grouped(None, (2, 2), 3, softcap=2.0, smooth_softmax=1),
    "sinks": lambda: grouped(None, (2, 2), 3, (None, None, None, floats(2, 2, 3, 3), floats(2))),
}


@pytest.mark.parametrize("name", CASES)
def test_against_onnxruntime(name, device):
    model, arrays = CASES[name]()
    assert_agrees(model, device, arrays, tolerance=2e-5)


def test_open_lengths_serve_a_shared_cache_too(device):
    model, shared = sharing(X[:1], (6,), 7)
    own = [shared[0], HALF[:1], -HALF[:1], *shared[3:]]
    assert_agrees(with_open_lengths(model, 0, 1, 2), device, shared, own, tolerance=2e-5)


@pytest.mark.parametrize("sizes", [(2, 4), (4, 2), (2, 4, 3)], ids=str)
def test_a_causal_mask_that_providers_align_differently_is_refused(sizes, device):
    model, arrays = unidirectional(*sizes)
    with pytest.raises(tx.UnsupportedError, match="providers disagree"):
        tx.compile(model, device=device)
    served = (unidirectional(*each, *sizes[2:])[1] for each in [(3, 3), (1, 4)])
    ex = assert_agrees(with_open_lengths(model, 0, 1, 2), device, *served, tolerance=2e-5)
    with pytest.raises(tx.Error, match="providers disagree"):
        ex(*arrays)


@pytest.mark.parametrize("past", [0, 3])
def test_the_standard_ops_causal_mask_starts_at_the_first_new_key(past, device):
    pasts = [None, *[floats(1, 2, past, 16)] * 2] if past else []
    inputs = [floats(1, 2, 2, 16), floats(1, 2, 4, 16), -floats(1, 2, 4, 16), *pasts]
    model, arrays = single("Attention", inputs, THREE if past else THREE[:1], is_causal=1)
    model.graph.node[0].domain, model.opset_import[0].version = "", 23
    assert_agrees(model, device, arrays, tolerance=2e-5)
