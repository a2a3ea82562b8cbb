"""Effective rank: the exponential of the entropy of a centred matrix's normalized singular values."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from geomcallback.geometry.document_batch import copy_to_device
from geomkernels import force_float32_matmul, to_float64

_SQUARING_COUNT = 32  # resolves singular values down to about 2^-16 of the largest
_MAX_BATCH_ELEMENTS = 2**24  # of float64 Gram matrices


def effective_rank(matrix: Tensor) -> float:
    """Compute the effective rank of a matrix whose rows are samples.

    Args:
        matrix: [rows, columns]. Each column's mean is subtracted first.

    Returns:
        A value from 1 to the smaller dimension, or NaN if all rows are equal or any value is not finite.

    Raises:
        ValueError: If `matrix` is empty or not two-dimensional.
    """
    return float(compute_effective_ranks([matrix]))


def compute_effective_ranks(matrices: Sequence[Tensor], center: bool = True) -> Tensor:
    """Return float64 [len(matrices)]: `effective_rank` of each, with no host synchronization on a GPU.

    Args:
        matrices: One or more matrices on one device. Their shapes may differ.
        center: Whether to subtract each column's mean. Pass False for a factor L of a Gram matrix L L'.

    Raises:
        ValueError: If a matrix is empty or not two-dimensional.
    """
    for matrix in matrices:
        if matrix.ndim != 2 or matrix.numel() == 0:
            raise ValueError(f"matrix must have the non-empty shape [rows, columns], but has {list(matrix.shape)}")
    if matrices[0].device.type in ("cpu", "mps"):
        return torch.stack([_compute_rank_from_eigenvalues(_compute_gram(x.float(), center)) for x in matrices])
    size = max(min(matrix.shape) for matrix in matrices)
    batch_size, ranks = max(1, _MAX_BATCH_ELEMENTS // size**2), []
    for start in range(0, len(matrices), batch_size):
        batch = matrices[start : start + batch_size]
        grams = batch[0].new_zeros(len(batch), size, size, dtype=torch.float64)
        for matrix, gram in zip(batch, grams, strict=True):
            gram[: min(matrix.shape), : min(matrix.shape)] = _compute_gram(matrix.double(), center)
        ranks.append(_compute_ranks_by_squaring(grams))
    return torch.cat(ranks)


def _compute_gram(matrix: Tensor, center: bool) -> Tensor:
    """Return the smaller of the two Gram matrices."""
    matrix = matrix.detach() - matrix.detach().mean(0) if center else matrix.detach()
    tall = matrix if len(matrix) >= matrix.shape[1] else matrix.T
    with force_float32_matmul(matrix.device):
        return tall.T @ tall


def _compute_rank_from_eigenvalues(gram: Tensor) -> Tensor:
    gram = to_float64(gram)
    if not gram.isfinite().all():
        return gram.new_tensor(math.nan)
    singular_values = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt()
    return torch.special.entr(singular_values / singular_values.sum()).sum().exp()


def _compute_ranks_by_squaring(grams: Tensor) -> Tensor:
    """Return the effective ranks of float64 Gram matrices [batch, size, size], by matrix products alone.

    A GPU's eigensolver synchronizes, and takes one matrix at a time. The step X <- 2X - X^2 instead maps each
    eigenvalue x of the normalized matrix to 1 - (1 - x)^2. So the trace after k steps is the sum of 1 - (1 - x)^(2^k),
    and fixed combinations of those traces give the sums of s and of s log s over the singular values s = sqrt(x).
    """
    power = grams.div_(2 * torch.linalg.matrix_norm(grams, keepdim=True))
    traces = []
    for _ in range(_SQUARING_COUNT):
        traces.append(power.diagonal(dim1=1, dim2=2).sum(1))
        power = torch.baddbmm(power, power, power, beta=2, alpha=-1)
    total, weighted_logarithms = copy_to_device(_fit_trace_weights(), grams.device) @ torch.stack(traces)
    return total * torch.exp(-weighted_logarithms / total)


@cache
def _fit_trace_weights() -> np.ndarray:
    """Return [2, _SQUARING_COUNT]: least-squares weights of the traces that approximate s and s log s."""
    eigenvalues = np.geomspace(2.0 ** -(_SQUARING_COUNT + 4), 0.5, 1000)
    singular_values = np.sqrt(eigenvalues)
    basis = -np.expm1(np.log1p(-eigenvalues)[:, None] * 2.0 ** np.arange(_SQUARING_COUNT))
    targets = np.column_stack([singular_values, singular_values * np.log(singular_values)])
    return np.linalg.lstsq(basis, targets, rcond=1e-9)[0].T.copy()
