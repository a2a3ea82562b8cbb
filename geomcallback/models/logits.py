"""Comparisons of logits. Each returns a tensor on the logits' device, so none synchronizes with the host."""

import torch
from torch import Tensor

_MASKED_LOGIT = -3e4  # this far under a row's maximum, a logit stands for minus infinity (float16 ends at -65504)
_TOLERANCE = 0.01  # on the worst logit, as a fraction of how much logits vary between positions


def find_unmasked_columns(logits: Tensor) -> Tensor:
    """Return a [vocabulary] mask of the columns of [rows, vocabulary] `logits` that are not always minus infinity."""
    return ~(logits.float() - logits.amax(1, keepdim=True).float() < _MASKED_LOGIT).all(0)


def centre_logits(logits: Tensor, mask: Tensor) -> Tensor:
    """Return float32 `logits` minus each row's mean over the columns in `mask`, with zeros in the other columns."""
    kept = torch.where(mask, logits.float(), 0)
    return torch.where(mask, kept - kept.sum(-1, keepdim=True) / mask.sum(), 0)


def estimate_epsilon(logits: Tensor) -> Tensor:
    """Return the epsilon of the coarsest dtype that represents `logits`, which may have been upcast from it."""
    sample = logits[:: max(1, len(logits) // 4)]
    epsilon = sample.new_full((), torch.finfo(logits.dtype).eps, dtype=torch.float32)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        epsilon = epsilon.masked_fill((sample.to(dtype) == sample).all(), torch.finfo(dtype).eps)
    return epsilon


def are_logits_close(actual: Tensor, expected: Tensor, mask: Tensor) -> Tensor:
    """Return whether the columns in `mask` are equal up to rounding and to a constant in each row."""
    unmasked = torch.where(mask, expected, 0)
    rounding = unmasked.abs().max() * estimate_epsilon(unmasked).clamp_min(1e-6)
    actual, expected = centre_logits(actual, mask), centre_logits(expected, mask)
    spread = ((expected - expected.mean(0)).square().mean(0).sum() / mask.sum()).sqrt()
    return (actual - expected).abs().max() <= _TOLERANCE * spread + rounding


def compute_position_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the distance between two [..., vocabulary] logits at each position, over the finite columns."""
    first, second = (x.float().nan_to_num(0, 0, 0).clamp_min(_MASKED_LOGIT) for x in (first, second))
    return (first - second).norm(dim=-1)
