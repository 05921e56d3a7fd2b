"""Random ops: their generator, their distributions, and the stream that an executor keeps."""

import math
import pickle

import pytest
import torch
from torch import distributions as d

import tritonexec as tx
from tests.frontends.onnx.models import parse
from tritonexec.ir.primitives.philox import philox

COUNT = 20_000


def assert_distributed(sample, cdf):
    """Kolmogorov and Smirnov's test, at a level of about 1e-5."""
    ordered = sample.cpu().flatten().double().sort().values
    gap = (cdf(ordered) - (torch.arange(len(ordered)) + 0.5) / len(ordered)).abs().max()
    assert gap < 2.5 / math.sqrt(len(ordered)) + torch.finfo(sample.dtype).eps


def assert_frequencies(sample, chances):
    counts = torch.bincount(sample.cpu().flatten().long(), minlength=len(chances))
    expected = torch.as_tensor(chances, dtype=torch.float64) * sample.numel()
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


def test_philox_gives_the_published_answers():
    """From the known answers of Random123, for all bits clear and all bits set."""
    bits = philox(*[torch.tensor([0, -1])] * 3)
    assert [hex(each % 2**64) for each in bits.tolist()] == ["0xe169c58d6627e8d5", "0x41c83b0e408f276d"]


NORMAL = d.Normal(0.0, 1.0).cdf
CONTINUOUS = {
    "rand": (torch.rand_like, lambda x: x),
    "rand, bfloat16": (lambda x: torch.rand(x.shape, dtype=torch.bfloat16), lambda x: x),
    "randn": (torch.randn_like, NORMAL),
    "randn, float64": (lambda x: torch.randn(x.shape, dtype=torch.float64), NORMAL),
    "two draws": (lambda x: (torch.randn_like(x) - torch.randn_like(x)) / 2**0.5, NORMAL),
    "neighbours": (lambda x: torch.randn_like(x).view(-1, 4).sum(1) / 2, NORMAL),
    "normal_": (lambda x: x.clone().normal_(3.0), d.Normal(3.0, 1.0).cdf),
    "normal": (lambda x: torch.normal(x + 1, 2.0), d.Normal(1.0, 2.0).cdf),
    "normal of a size": (lambda x: torch.normal(1.0, 2.0, x.shape), d.Normal(1.0, 2.0).cdf),
    "uniform_": (lambda x: x.clone().uniform_(-2, 6), d.Uniform(-2.0, 6.0).cdf),
    "exponential_": (lambda x: x.clone().exponential_(3), d.Exponential(3.0).cdf),
    "cauchy_": (lambda x: x.clone().cauchy_(), d.Cauchy(0.0, 1.0).cdf),
    "log_normal_": (lambda x: x.clone().log_normal_(0.5, 1), d.LogNormal(0.5, 1.0).cdf),
    "a huge range": (lambda x: torch.randint(3 << 61, x.shape).double(), lambda x: x / (3 << 61)),
}
CHANCES = torch.tensor([0.1, 0.0, 0.6, 0.3, 0.0])
DISCRETE = {
    "randint": (lambda x: torch.randint(2, 5, x.shape), [0, 0, 1 / 3, 1 / 3, 1 / 3]),
    "randint_like": (lambda x: torch.randint_like(x, 4), [0.25] * 4),
    "random_": (lambda x: x.clone().random_(4), [0.25] * 4),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.3), [0.7, 0.3]),
    "bernoulli_": (lambda x: x.clone().bernoulli_(), [0.5, 0.5]),
    "multinomial": (lambda x: torch.multinomial(x[:, None] + 7 * CHANCES, 1), CHANCES),
    "with replacement": (lambda x: torch.multinomial(x[0] + CHANCES, COUNT, True), CHANCES),
    "the second of two": (
        lambda x: (x[:, None] + CHANCES).multinomial(2)[:, 1],
        [0.1929, 0, 0.3238, 0.4833, 0],
    ),
    "randperm": (lambda x: torch.randperm(4000)[:2000] // 1000, [0.25] * 4),
}


@pytest.mark.parametrize("name", [*CONTINUOUS, *DISCRETE])
def test_distributions(name, device):
    (function, expected), x = (CONTINUOUS | DISCRETE)[name], torch.zeros(COUNT)
    sample = tx.compile(function, (x,), device=device)(x.to(device))
    assert sample.dtype == function(x).dtype
    (assert_distributed if name in CONTINUOUS else assert_frequencies)(sample, expected)


def test_onnx(device):
    model = parse(f"""(float[{COUNT}] p, float[1,2] logits) =>
        (float[N] u, float[N] n, float[N] l, float[N] b, int32[1,N] m, float[2] small) {{
        u = RandomUniform<shape=[{COUNT}], low=1.0, high=3.0>()
        n = RandomNormal<shape=[{COUNT}], scale=2.0>()
        l = RandomNormalLike<mean=5.0, seed=1.0>(p)
        b = Bernoulli(p)
        m = Multinomial<sample_size={COUNT}>(logits)
        small = RandomUniform<shape=[2]>() }}""")
    ex, inputs = (
        tx.compile(model, device=device),
        (torch.full((COUNT,), 0.2), torch.tensor([[1.0, 3.0]]).log()),
    )
    u, n, like, b, m, small = ex(*inputs)
    for sample, law in ((u, d.Uniform(1.0, 3.0)), (n, d.Normal(0.0, 2.0)), (like, d.Normal(5.0, 1.0))):
        assert_distributed(sample, law.cdf)
    assert_frequencies(b, [0.8, 0.2])
    assert_frequencies(m, [0.25, 0.75])
    assert not ex(*inputs)[-1].equal(small)


def noise(transposed=False):
    g = tx.GraphBuilder()
    drawn = g.rand(70, 130)
    return g.build(drawn.T if transposed else drawn, drawn.amax(1), g.randn(5))


@pytest.mark.core
def test_each_run_draws_anew_and_a_seed_repeats_them_however_they_are_fused(device):
    ex, other = (tx.compile(noise(each), device=device) for each in (False, True))
    ex.seed(2**64 - 5)
    runs = ex(), ex()
    assert not runs[0][0].equal(runs[1][0]) and runs[0][0].amax(1).equal(runs[0][1])
    assert ex.check().op is None
    other.seed(2**64 - 5)
    for run in runs:
        assert other()[0].T.equal(run[0])


def test_where_seeds_come_from(device, tmp_path):
    def first(make):
        torch.manual_seed(3)
        return make()()[0]

    ex = tx.compile(noise(), device=device)
    ex.save(tmp_path / "noise.tx")
    assert first(lambda: tx.compile(noise(), device=device)).equal(
        first(lambda: tx.load(tmp_path / "noise.tx", device))
    )
    clone, copy, before = ex.clone(), pickle.loads(pickle.dumps(ex)), ex()[0]
    assert not clone()[0].equal(before) and not copy()[0].equal(before)
    ex.reset_state()
    assert not ex()[0].equal(before)


def test_torch_compile_follows_torchs_seed(device):
    compiled = torch.compile(
        lambda x: x + torch.rand_like(x), backend="tritonexec", options={"fallback": False}
    )
    x, runs = torch.zeros(9, device=device), []
    for _ in range(2):
        torch.manual_seed(1)
        runs += compiled(x), compiled(x)
    assert runs[0].equal(runs[2]) and runs[1].equal(runs[3]) and not runs[0].equal(runs[1])


def test_bad_probabilities_and_generators_are_errors(device):
    ex = tx.compile(lambda p: p.multinomial(1), (CHANCES,), device=device)
    with pytest.raises(tx.Error, match="none negative"):
        ex(-CHANCES.to(device))
        ex.synchronize()
    generator = torch.Generator()
    with pytest.raises(tx.Error, match="Generator"):
        tx.compile(lambda x: x + torch.rand(5, generator=generator), (CHANCES,), device=device)
