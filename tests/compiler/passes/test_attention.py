import math

import pytest
import torch

import tritonexec as tx
from tests.compiler.passes.support import assert_close, error, nodes_of, traced
from tests.compiler.support import checked_plan, graph_of
from tritonexec.compiler.passes import optimise
from tritonexec.ir.primitives import Attention, Expand, Matmul, Pointwise, Reduce
from tritonexec.ir.primitives.reference import evaluate

MIN = torch.finfo(torch.float32).min


def operands(dtype=torch.float32, rows=5):
    """The second sequence is all padding, so its rows see no key."""
    keep = torch.tensor([[1, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0]]).bool().view(2, 1, 1, 6)
    shapes = [(2, 3, rows, 8), (2, 3, 6, 8), (2, 3, 6, 4)]
    return *(torch.randn(shape).to(dtype) for shape in shapes), keep


def additive(keep, like, fill):
    return keep.to(like.dtype).masked_fill(~keep, fill).masked_fill(keep, 0)


def guarded(weights):
    return weights.masked_fill(weights.isnan(), 0)


def by_hand(scores):
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def folded_heads(q, k, v, keep):
    scores = q.flatten(0, 1).bmm(k.flatten(0, 1).mT).reshape(2, 3, -1, 6) + additive(keep, q, MIN)
    return scores.flatten(0, 1).softmax(-1).bmm(v.flatten(0, 1))


# Each runs on tensors and on a builder's values alike.
SPELLINGS = {
    "plain": lambda q, k, v, keep: (q @ k.mT / math.sqrt(8)).softmax(-1) @ v,
    "by_hand": lambda q, k, v, keep: by_hand(0.3 * (q @ k.mT)) @ v,
    "shifted_first": lambda q, k, v, keep: ((s := q @ k.mT) - s.amax(-1, keepdim=True)).softmax(-1) @ v,
    "added_min": lambda q, k, v, keep: (additive(keep, q, MIN) + q @ k.mT * 0.3).softmax(-1) @ v,
    "added_inf": lambda q, k, v, keep: (q @ k.mT + additive(keep, q, -math.inf)).softmax(-1) @ v,
    "subtracted": lambda q, k, v, keep: (q @ k.mT - additive(keep, q, 3.0)).softmax(-1) @ v,
    "scaled_last": lambda q, k, v, keep: ((q @ k.mT + additive(keep, q, -2.0)) * 0.3).softmax(-1) @ v,
    "filled_inf": lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "filled_min": lambda q, k, v, keep: (q @ k.mT).where(keep, MIN).softmax(-1) @ v,
    "filled_mildly": lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, -1e4).softmax(-1) @ v,
    "two_masks": lambda q, k, v, keep: ((q @ k.mT + v[..., :1].mT).where(keep, MIN)).softmax(-1) @ v,
    "onnx": lambda q, k, v, keep: (
        guarded(((q * 0.6) @ (k.mT * 0.6) + additive(keep, q, -math.inf)).softmax(-1)) @ v
    ),
    "capped": lambda q, k, v, keep: (
        ((q @ k.mT * 0.6 / 2).tanh() * 2 + additive(keep, q, MIN)).softmax(-1) @ v
    ),
    "folded_heads": folded_heads,
    "one_head": lambda q, k, v, keep: (q[0, 0] @ k[0, 0].T).softmax(-1) @ v[0, 0],
}
NEAR_MISSES = {
    "other_axis": lambda q, k, v, keep: (q @ k.mT).softmax(-2) @ v,
    "zero_fill": lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, 0.0).softmax(-1) @ v,
    "negated": lambda q, k, v, keep: ((q @ k.mT).masked_fill(~keep, -1e9) * -1).softmax(-1) @ v,
    "masked_then_capped": lambda q, k, v, keep: (q @ k.mT).where(keep, MIN).tanh().softmax(-1) @ v,
    "capped_twice": lambda q, k, v, keep: (q @ k.mT).tanh().tanh().softmax(-1) @ v,
    "masked_after": lambda q, k, v, keep: (q @ k.mT).softmax(-1).masked_fill(~keep, 0) @ v,
    "competing": lambda q, k, v, keep: (
        ((q @ k.mT).where(keep, -1e4) + additive(~keep, q, -1e4)).softmax(-1) @ v
    ),
    "doubled": lambda q, k, v, keep: ((s := q @ k.mT) + s).softmax(-1) @ v,
    "weights_wanted": lambda q, k, v, keep: ((p := (q @ k.mT).softmax(-1)) @ v, p),
    "scores_wanted": lambda q, k, v, keep: (s := q @ k.mT).softmax(-1) @ v + s.sum(),
}


def compiled(function, inputs, **shapes):
    return optimise(traced(lambda g, *values: function(*values), *inputs, **shapes))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_are_recovered_with_their_meaning(name, rows):
    inputs = operands(rows=rows)
    graph = compiled(SPELLINGS[name], inputs)
    assert len(nodes_of(graph, Attention)) == 1 and not nodes_of(graph, Matmul | Reduce)
    torch.testing.assert_close(evaluate(graph, inputs)[0], SPELLINGS[name](*inputs), equal_nan=True)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_are_left_alone(name):
    inputs = operands()
    graph = traced(lambda g, *values: NEAR_MISSES[name](*values), *inputs)
    assert not nodes_of(optimise(graph), Attention)
    assert_close(graph, optimise(graph), *inputs)


def test_a_safe_softmax_makes_safe_attention():
    inputs = operands()
    graph = traced(lambda g, q, k, v, keep: (q @ k.mT).where(keep, -math.inf).safe_softmax(-1) @ v, *inputs)
    assert [node.op.safe for node in nodes_of(optimise(graph), Attention)] == [True]
    assert_close(graph, optimise(graph), *inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("adds", [True, False])
def test_half_types_round_no_worse_and_average_a_hidden_row(dtype, adds):
    def function(q, k, v, keep):
        scores, least = q @ k.mT * 0.3, torch.finfo(q.dtype).min
        scores = scores + additive(keep, q, least) if adds else scores.where(keep, least)
        return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ v

    *floats, keep = inputs = operands(dtype)
    graph, exact = compiled(function, inputs), function(*(x.double() for x in floats), keep)
    assert nodes_of(graph, Attention)
    assert error(evaluate(graph, inputs)[0], exact) <= error(function(*inputs), exact)


def test_the_bias_is_computed_before_it_is_broadcast():
    graph = compiled(SPELLINGS["filled_min"], operands())
    assert isinstance(nodes_of(graph, Attention)[0].inputs[3].op, Expand)
    assert [node.type.shape for node in nodes_of(graph, Pointwise)] == [(2, 1, 1, 6)]


def test_symbolic_sizes():
    inputs = operands()
    shapes = {"x0": ("b", 3, "l", 8), "x1": ("b", 3, "s", 8), "x2": ("b", 3, "s", 4), "x3": ("b", 1, 1, "s")}
    graph = compiled(SPELLINGS["onnx"], inputs, **shapes)
    assert nodes_of(graph, Attention)
    torch.testing.assert_close(evaluate(graph, inputs)[0], SPELLINGS["onnx"](*inputs))


def test_attention_is_not_recovered_across_devices():
    def function(g, q, k, v, keep):
        with g.on("scores"):
            scores = q @ k.mT
        return scores.softmax(-1) @ v

    assert not nodes_of(optimise(traced(function, *operands())), Attention)


@pytest.mark.parametrize("fill", [-30.0, -1e4, -1e9])
@pytest.mark.parametrize("is_causal", [True, False])
def test_a_hidden_key_wins_where_the_scores_are_below_the_fill(fill, is_causal, device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")  # So that the first queries skip blocks of keys.
    q, k, v = torch.zeros(150, 4), torch.ones(150, 4), torch.randn(150, 4)
    q[::3, 0], q[1::3, 0] = 4 * fill, fill

    def function(q, k, v):
        maker = torch if isinstance(q, torch.Tensor) else q.builder
        hidden = maker.ones(150, 150, dtype=torch.bool).triu(1)
        return (q @ k.mT).masked_fill(hidden if is_causal else hidden.mT, fill).softmax(-1) @ v

    (attention,) = nodes_of(optimise(graph_of(function, q, k, v)), Attention)
    assert (attention.op.causal, len(attention.inputs)) == (is_causal, 4 - is_causal)
    assert len(checked_plan(function, q, k, v, device=device).launches) == 1


def test_a_guard_against_nan_also_clears_the_rows_of_bad_scores(device):
    q, k, v, keep = operands()
    q[0, 0, 1, 0], q[0, 1, 2, 0] = math.nan, math.inf
    assert len(checked_plan(SPELLINGS["onnx"], q, k, v, keep, device=device).launches) == 1


def test_a_saved_program_keeps_the_fill_and_the_guard(device, tmp_path):
    def function(q, k, v, keep):
        return guarded((q @ k.mT).masked_fill(~keep, -5.0).softmax(-1)) @ v

    inputs = operands()
    inputs[0][0, 0, 0] = math.nan
    tx.compile(graph_of(function, *inputs), device=device).save(tmp_path / "attention.tx")
    loaded = tx.load(tmp_path / "attention.tx", device)
    torch.testing.assert_close(loaded(*inputs), function(*inputs), check_device=False)


def test_a_mild_causal_fill_in_float16_at_any_length(device, monkeypatch):
    monkeypatch.setenv("TRITONEXEC_TILES", "sm_90")

    def function(maker, q, k, v):
        future = maker.ones(q.shape[0], q.shape[0], dtype=torch.bool).triu(1)
        return (q @ k.mT).masked_fill(future, -1e4).softmax(-1) @ v

    example = torch.empty(3, 1, 16, dtype=torch.float16)
    executor = tx.compile(traced(function, *example, **{f"x{i}": ("n", 16) for i in range(3)}), device=device)
    for length in 130, 200:
        q, k, v = (
            torch.zeros(length, 16).half(),
            torch.ones(length, 16).half(),
            torch.randn(length, 16).half(),
        )
        q[::2, 0] = -40_000
        want = function(torch, q.float(), k.float(), v.float()).half()
        torch.testing.assert_close(executor(q, k, v), want, check_device=False, rtol=2e-3, atol=2e-3)
