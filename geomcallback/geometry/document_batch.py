"""Documents that are fitted together, and helpers that keep their tensors on the device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from geomkernels import force_float32_matmul


@dataclass(frozen=True, eq=False)
class DocumentBatch:
    """Documents whose states have one width, dtype and device. Their lengths may differ.

    Attributes:
        states: Each document's [positions, width] matrix.
        rows: The indices of each document's points, which are the states to fit.
    """

    states: Sequence[Tensor]
    rows: Sequence[np.ndarray]

    @property
    def device(self) -> torch.device:
        return self.states[0].device

    @cached_property
    def point_counts(self) -> np.ndarray:
        return np.array([len(rows) for rows in self.rows], dtype=np.int64)

    @property
    def pair_counts(self) -> np.ndarray:
        return self.point_counts * (self.point_counts - 1) // 2

    @property
    def last_ranks(self) -> np.ndarray:
        """The rank of the last pair in the fit of `corr_dim`. Distances up to it are exact."""
        return (self.point_counts - 1) // 2

    @property
    def wide_ranks(self) -> np.ndarray:
        """The rank of the last pair in the fit of `corr_dim_wide`."""
        return np.minimum(50 * self.point_counts, self.pair_counts // 10)

    @cached_property
    def padded_rows(self) -> Tensor:
        """`rows` as [documents, max_point_count] on the device."""
        return copy_to_device(stack_cyclically(self.rows), self.device)

    def gather_points(self) -> Tensor:
        """Copy the points to [documents, max_point_count, width], in float32 unless they are float64."""
        dtype = torch.promote_types(self.states[0].dtype, torch.float32)
        points = self.states[0].new_empty(*self.padded_rows.shape, self.states[0].shape[1], dtype=dtype)
        for states, rows, output in zip(self.states, self.padded_rows, points, strict=True):
            if states.dtype == dtype:
                torch.index_select(states, 0, rows, out=output)
            else:
                output.copy_(states.index_select(0, rows))
        return points


def stack_cyclically(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Stack index arrays as int64. Short ones are repeated, so the padding changes no minimum or maximum."""
    length = max(map(len, arrays))
    return np.stack([np.resize(array, length) for array in arrays]).astype(np.int64, copy=False)


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` on `device`, without waiting for the device's queued work."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def gather_clamped(values: Tensor, indices: Tensor) -> Tensor:
    """Gather along dimension 1. Out-of-range `indices` occur only in documents that fail a check, and are clamped."""
    return values.gather(1, indices.clamp(0, values.shape[1] - 1))


@lru_cache(maxsize=64)
def sample_point_indices(point_count: int) -> np.ndarray:
    """Return a fixed sample of point indices that has about 32 pairs for each of `point_count` points."""
    size = min(point_count, max(256, 8 * math.isqrt(point_count)))
    return np.random.default_rng(0).choice(point_count, size, replace=False)


def compute_squared_distances(points: Tensor) -> Tensor:
    """Return [documents, pairs] from centred `points` [documents, count, width], in the order of `tril_indices`."""
    with force_float32_matmul(points.device):
        products = points @ points.mT
    norms, count = products.diagonal(dim1=1, dim2=2), points.shape[1]
    first, second = torch.tril_indices(count, count, -1, device=points.device)
    return (
        (norms[:, :, None] + norms[:, None]).sub_(products, alpha=2).flatten(1).index_select(1, first * count + second)
    )
