"""Fourier transforms and complex arithmetic, and the rarer ops of real pipelines, against eager torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft
from torch.export import Dim

import tritonexec as tx
from tests.frontends.torch.checks import check, check_calls

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
TURNS = torch.polar(torch.ones(4, 3), torch.arange(12.0).view(4, 3))


def spectra(x, **options):
    return torch.stft(x, 16, 4, window=torch.hann_window(16, device=x.device), return_complex=True, **options)


def masked(x):
    window = torch.hann_window(16, device=x.device)
    return torch.istft(spectra(x) * spectra(x).abs().sigmoid(), 16, 4, window=window, length=x.shape[-1])


def written_in_place(x):
    s = fft.rfft(x)
    s[:, :1] = 0
    s.real.mul_(2)
    torch.view_as_real(s)[1] += 1
    s /= s.abs() + 1
    s[:, 1] += 1j
    return fft.irfft(s / (s + 3)), s[:, 1:].angle(), s.exp().imag, s.transpose_(0, 1).real


def for_each(x):
    tensors = torch._foreach_add(torch._foreach_mul([x, x[0]], [2, 3]), [x, x[1]], alpha=2)
    torch._foreach_addcmul_(tensors, tensors, tensors, 0.5)
    return *torch._foreach_maximum(tensors, 0.5), *torch._foreach_norm(tensors)


SOURCES = {
    "power": (lambda x: spectra(x)[..., :-1].abs() ** 2, (2, 50)),
    "masked": (masked, (2, 50)),
    "split": (lambda x: torch.view_as_real(fft.fft(x, norm="ortho")), (2, 1000)),
    "options": (lambda x: spectra(x, center=False, normalized=True, onesided=False).imag, (50,)),
    "odd hop": (
        lambda x: torch.istft(spectra(x), 16, 5, 12, torch.ones(12, device=x.device), normalized=True),
        (50,),
    ),
    "prime": (lambda x: fft.irfft(fft.rfft(x, 521), 521), (2, 500)),
    "convolution": (lambda x: fft.irfft(fft.rfft(x, 21) * fft.rfft(x[0], 21).conj(), 21), (2, 9)),
    "two axes": (
        lambda x: (fft.ifft2(fft.fftshift(fft.fft2(x)) * 1j).real, fft.irfftn(fft.rfftn(x) ** 2 / 20)),
        (4, 5),
    ),
    "rope": (
        lambda x: torch.view_as_real(torch.view_as_complex(x.view(4, 3, 2)) * TURNS.to(x.device)),
        (4, 6),
    ),
    "writes": (written_in_place, (4, 5)),
    "foreach": (for_each, (4, 5)),
    "mode": (lambda x: tuple(x.round().mode(1)), (4, 9)),
    "nanmedian": (lambda x: (x.log().nanmedian(), x.log().nanmedian(1).values), (4, 5)),
    "pdist": (lambda x: (F.pdist(x), F.pdist(x, 1)), (5, 3)),
    "put": (lambda x: x.put(torch.tensor([1, -2, 1], device=x.device), x[0, :3], accumulate=True), (4, 5)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.core if at < 3 else ()) for at, x in enumerate(SOURCES)]
)
def test_against_eager(name, device):
    check(*SOURCES[name], device=device, **CLOSE)


@pytest.mark.parametrize("source", [masked, lambda x: fft.rfft(x).abs()])
def test_a_dynamic_length(source, device):
    ex = tx.compile(source, (torch.randn(2, 50),), dynamic_shapes=({1: Dim.AUTO},), device=device)
    check_calls(ex, source, [(torch.randn(2, n),) for n in (41, 63)], device, **CLOSE)


@pytest.mark.parametrize("norm", [lambda *args: F.batch_norm(*args, training=True), F.instance_norm])
def test_running_statistics_that_are_arguments_are_updated(norm, device):
    check(lambda x, mean, variance: norm(x, mean, variance), (4, 5, 3), (5,), (5,), device=device, **CLOSE)


@pytest.mark.parametrize(
    ("source", "example", "cause"),
    [
        (fft.rfft, torch.ones(4), "a result is complex"),
        (torch.abs, torch.ones(4, dtype=torch.complex64), "complex"),
        (lambda x: fft.rfft(x).conj().mul_(2).real, torch.ones(4), "writes through a view"),
    ],
)
def test_what_is_refused(source, example, cause, device):
    with pytest.raises(tx.UnsupportedError, match=cause):
        tx.compile(lambda x: source(x), (example,), device=device)


def test_windows_that_leave_a_gap_are_an_error(device):
    ex = tx.compile(lambda x: torch.istft(spectra(x), 16, 8, 4, x[:4]), (torch.ones(50),), device=device)
    with pytest.raises(tx.Error, match="cover every sample"):
        ex(torch.ones(50))
        ex.synchronize()


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_a_window_may_be_made_inside_the_source(device, name):
    def windowed(x):
        window = getattr(torch, f"{name}_window")
        sizes = [window(n, periodic, device=x.device) for n in (1, 2, 7) for periodic in (True, False)]
        return x * window(8, dtype=torch.float64, device=x.device), *sizes

    check(windowed, 8, device=device)
