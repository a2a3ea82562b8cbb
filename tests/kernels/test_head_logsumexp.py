import pytest
import torch

from geomkernels import head_logsumexp
from tests.kernels.backends import BACKENDS, force_backend


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "token_count", "vocab_size", "width"),
    [
        (torch.float32, 131, 2500, 70),
        (torch.bfloat16, 131, 2500, 70),
        (torch.float16, 128, 512, 64),
        (torch.float32, 1, 3, 5),
    ],
)
def test_head_logsumexp_matches_float64_under_large_offset(
    backend, device, dtype, token_count, vocab_size, width, monkeypatch
):
    force_backend(monkeypatch, backend)
    torch.manual_seed(0)
    hidden = (torch.randn(token_count, width) + 20).to(dtype)
    weight = (0.2 * torch.randn(vocab_size, width) + 1).to(dtype)
    bias, origin = torch.randn(vocab_size), weight.float().mean(0)
    bias[1024:2048] = bias[1] = -torch.inf  # whole vocabulary blocks, and a single entry
    expected = (hidden.double() @ (weight.double() - origin).T + bias).logsumexp(1)
    with torch.autocast(device, torch.bfloat16):
        actual = head_logsumexp(*(tensor.to(device) for tensor in (hidden, weight, bias, origin)))
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=1e-4 if backend == "torch" else 4e-3)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
def test_head_logsumexp_covers_several_chunks_and_groups(backend, device, monkeypatch):
    force_backend(monkeypatch, backend)
    if backend != "torch":
        monkeypatch.setattr("geomkernels.head_logsumexp_triton._MAX_QUANTIZED_ELEMENTS", 512 * 8)
    torch.manual_seed(0)
    hidden, weight, bias = torch.randn(2200, 8), torch.randn(600, 8), torch.randn(600)
    actual = head_logsumexp(*(tensor.to(device) for tensor in (hidden, weight, bias, torch.zeros(8))))
    torch.testing.assert_close(actual.cpu(), (hidden @ weight.T + bias).logsumexp(1), rtol=1e-3, atol=0)


def test_head_logsumexp_error_names_expected_and_actual_shape():
    with pytest.raises(ValueError, match=r"weight must have .*\[vocab_size, width=4\], but has \[9, 5\]"):
        head_logsumexp(torch.ones(2, 4), torch.ones(9, 5), torch.ones(9), torch.ones(4))
    with pytest.raises(ValueError, match=r"bias must have .*\[vocab_size=9\], but has \[8\]"):
        head_logsumexp(torch.ones(2, 4), torch.ones(9, 4), torch.ones(8), torch.ones(4))
    with pytest.raises(ValueError, match=r"backend must be one of .* but is 'cuda'"):
        head_logsumexp(torch.ones(2, 4), torch.ones(9, 4), torch.ones(9), torch.ones(4), backend="cuda")
