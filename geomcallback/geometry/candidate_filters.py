"""Normalized copies of the points, in which inner products find the candidates for the closest pairs.

All distances here are squared, and in the units of the normalized copies.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from geomcallback.geometry.count_sketch import apply_count_sketch, generate_sketch_signs
from geomcallback.geometry.document_batch import (
    DocumentBatch,
    compute_squared_distances,
    copy_to_device,
    gather_clamped,
    sample_point_indices,
)
from geomkernels import to_float64

_SKETCH_WIDTH = 2048  # a squared distance then has an error of about 3%
_SKETCH_MARGIN = 0.25  # eight times that error
_SKETCH_CHUNK_ELEMENTS = 2**19
_MIN_SKETCH_POINT_COUNT = 1500  # with fewer, the checks cost what the sketch saves
_MIN_DISTANCE_GROWTH = 1.3  # over an eightfold rank, as in a dimension of 16
_FIRST_QUANTILE_RANK = 64
_MAX_ROUNDING_FRACTION = 0.03  # the largest rounding error, relative to the range of the closest pairs' distances


@dataclass(frozen=True)
class CandidateFilter:
    """Describes copies that have the points' own distances, up to rounding.

    In the methods, `scanned` [documents, listed] are ascending distances from the scan, and `last_ranks`
    [documents, 1] is the number of closest pairs that must be exact.

    Attributes:
        scales: [documents, 1]: the factor that restores each document's units.
    """

    scales: Tensor

    def get_recompute_cutoffs(self, scanned: Tensor, last_ranks: Tensor) -> Tensor:
        """Return the scanned distance [documents, 1] up to which pairs must be recomputed."""
        return gather_clamped(scanned, 2 * last_ranks - 1)

    def count_verified_pairs(self, errors: Tensor, exact: Tensor, last_ranks: Tensor, cutoffs: Tensor) -> Tensor:
        """Return how many closest pairs [documents, 1] are certain; 0 if the filter was too coarse.

        Args:
            errors: The absolute error of the scan for each recomputed pair; 0 for padding.
            exact: Those pairs' exact distances, ascending; infinity for padding.
            last_ranks: See the class.
            cutoffs: Every pair with a smaller scanned distance was recomputed.
        """
        distance_range = gather_clamped(exact, last_ranks - 1) - exact[:, :1]
        # The scan stores float32, whose spacing at the distance of a far pair says nothing about a tight cluster.
        excess_errors = errors - torch.finfo(torch.float32).eps * exact
        is_verified = excess_errors.amax(1, keepdim=True) <= _MAX_ROUNDING_FRACTION * distance_range
        return is_verified * exact.isfinite().sum(1, keepdim=True)

    def correct_distances(self, scanned: Tensor, exact: Tensor, last_ranks: Tensor) -> Tensor:
        """Estimate the true distances at the ranks of `scanned`. `exact` is as in `count_verified_pairs`."""
        return scanned


@dataclass(frozen=True)
class SketchFilter(CandidateFilter):
    """Describes the count sketch of one document, which stretches some directions and shrinks others.

    Attributes:
        sketched_quantiles: Quantiles of a sample's distances in the sketch.
        true_quantiles: The same quantiles of the sample's true distances.
    """

    sketched_quantiles: np.ndarray
    true_quantiles: np.ndarray

    def get_recompute_cutoffs(self, scanned: Tensor, last_ranks: Tensor) -> Tensor:
        margin = gather_clamped(scanned, last_ranks - 1) * (1 + _SKETCH_MARGIN)
        return torch.maximum(super().get_recompute_cutoffs(scanned, last_ranks), margin)

    def count_verified_pairs(self, errors: Tensor, exact: Tensor, last_ranks: Tensor, cutoffs: Tensor) -> Tensor:
        # A pair that was not recomputed must lie beyond the last rank, even with the largest observed error.
        max_relative_error = (errors / exact.clamp_min(1e-300)).amax(1, keepdim=True)
        return (gather_clamped(exact, last_ranks - 1) * (1 + max_relative_error) <= cutoffs) * last_ranks

    def correct_distances(self, scanned: Tensor, exact: Tensor, last_ranks: Tensor) -> Tensor:
        last_scanned, last_exact = (float(gather_clamped(values, last_ranks - 1)) for values in (scanned, exact))
        is_farther = self.sketched_quantiles > last_scanned
        sketched = np.append(last_scanned, self.sketched_quantiles[is_farther])
        true = np.append(last_exact, self.true_quantiles[is_farther])
        return scanned * torch.from_numpy(np.interp(scanned.numpy(), sketched, true / sketched))


# Normalized points [documents, max_point_count, width], centred and with entries from -1 to 1; and their description.
FilteredPoints = tuple[Tensor, CandidateFilter]


def build_float32_filter(batch: DocumentBatch) -> FilteredPoints:
    """Centre each document on its mean."""
    points = batch.gather_points()
    scales = _normalize_points(points, points.mean(1, keepdim=True))
    return points.float(), CandidateFilter(scales)


def build_float64_filter(batch: DocumentBatch) -> FilteredPoints:
    """Resolve a tight cluster in a batch of one document, whose closest pairs are lost in float32 inner products.

    Rounding errors grow with the distance from the centre, so the centre is a point of a sample's closest pair.
    """
    points = to_float64(batch.gather_points())
    sample = points.index_select(1, copy_to_device(sample_point_indices(points.shape[1]), points.device))
    closest_pair = int(compute_squared_distances(sample - sample.mean(1, keepdim=True)).argmin())
    row = (1 + math.isqrt(1 + 8 * closest_pair)) // 2  # of that entry of a strictly lower triangle
    return points, CandidateFilter(_normalize_points(points, sample[:, row, None]))


def can_use_sketch(states: Tensor, point_count: int) -> bool:
    """Return whether a count sketch would save time on these states."""
    return states.is_cpu and states.shape[1] >= 2 * _SKETCH_WIDTH and point_count >= _MIN_SKETCH_POINT_COUNT


def build_sketch_filter(batch: DocumentBatch) -> FilteredPoints | None:
    """Sketch a batch of one document. Returns None if that saves no time, or would blur the closest pairs."""
    (states,), (rows,) = batch.states, batch.rows
    if not can_use_sketch(states, len(rows)):
        return None
    sample_indices = sample_point_indices(len(rows))
    sample, sample_filter = build_float32_filter(DocumentBatch([states], [rows[sample_indices]]))
    true = _sort_distances(sample)
    if not true[128] > _MIN_DISTANCE_GROWTH * true[16] > 0:
        return None
    signs = generate_sketch_signs(states.shape[1], states.device)
    origin = states[rows[0]].to(torch.promote_types(states.dtype, torch.float32))
    points, chunk_size = origin.new_empty(1, len(rows), _SKETCH_WIDTH), max(1, _SKETCH_CHUNK_ELEMENTS // len(origin))
    for chunk, output in zip(batch.padded_rows[0].split(chunk_size), points[0].split(chunk_size), strict=True):
        output.copy_(apply_count_sketch(states.index_select(0, chunk).to(origin).sub_(origin), signs, _SKETCH_WIDTH))
    scales = _normalize_points(points, points.mean(1, keepdim=True))
    points = points.float()
    sketched = _sort_distances(points[:, sample_indices])
    true *= float(sample_filter.scales / scales) ** 2
    starts = np.geomspace(_FIRST_QUANTILE_RANK, len(true), 16, dtype=int)[:-1]
    sizes = np.diff(starts, append=len(true))
    return points, SketchFilter(scales, *(np.add.reduceat(values, starts) / sizes for values in (sketched, true)))


def _sort_distances(points: Tensor) -> np.ndarray:
    return np.sort(compute_squared_distances(points)[0].numpy()).astype(float)


def _normalize_points(points: Tensor, centres: Tensor) -> Tensor:
    """Centre and scale `points` in place, and return the scales. Identical points become zeros."""
    flat = points.sub_(centres).flatten(1)
    scales = torch.maximum(flat.amax(1, keepdim=True), -flat.amin(1, keepdim=True))
    flat.div_(scales.clamp_min_(torch.finfo(points.dtype).tiny))
    return to_float64(scales)
