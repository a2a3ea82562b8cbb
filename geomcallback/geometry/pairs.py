"""The distribution of each document's pair distances: exact for the closest pairs, and binned for the others."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from geomcallback.geometry.candidate_filters import CandidateFilter, build_float32_filter
from geomcallback.geometry.document_batch import (
    DocumentBatch,
    compute_squared_distances,
    copy_to_device,
    gather_clamped,
    sample_point_indices,
    stack_cyclically,
)
from geomkernels import PairScan, scan_pairs, to_float64

# Multiples of the last rank.
_MIN_LISTED_FACTOR = 2  # a scan must list this many pairs
_OVERSAMPLING_FACTOR = 8  # its threshold aims at this many, because it is estimated from a sample
_CAPACITY_FACTOR = 64  # and its list holds this many

_MAX_SCAN_COUNT = 4
_MAX_BIN_RATIO = 1.1  # in squared distance; wider bins bias the wide fit by about 1%
_TIE_TOLERANCE = 1e-4  # pairs this close to the cutoff are recomputed too, so that ties are not split
_MAX_TIE_COUNT = 64  # how many of those a pass without synchronization can recompute
_RADIUS_TOLERANCE = 1e-12
_CPU_CHUNK_ELEMENTS = 2**17  # of pair differences, held at once
_GPU_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class PairDistances:
    """Each document's cumulative pair count as a function of the radius. The first dimension is the document.

    Attributes:
        exact_counts: [documents, 1]: how many leading `radii` are exact. 0 if the candidate filter was too coarse,
            and the document's other values are then meaningless.
        closest_pairs: [documents, k, 2]: the point indices of those pairs.
        radii: float64 [documents, m], ascending.
        counts: float64 [documents, m]: the number of pairs within each radius.
    """

    exact_counts: Tensor
    closest_pairs: Tensor
    radii: Tensor
    counts: Tensor

    def get_radii(self, ranks: Tensor) -> Tensor:
        """Return the distances of the pairs at `ranks` [documents, n], which count from 1."""
        binned = _interpolate_log_log(ranks, self.counts, self.radii)
        return torch.where(ranks <= self.exact_counts, gather_clamped(self.radii, ranks.long() - 1), binned)

    def count_pairs_within(self, radii: Tensor) -> Tensor:
        """Return the number of pairs within each of `radii` [documents, n]."""
        exact = torch.searchsorted(self.radii, radii * (1 + _RADIUS_TOLERANCE), right=True).minimum(self.exact_counts)
        is_exact = radii <= gather_clamped(self.radii, self.exact_counts - 1) * (1 + _RADIUS_TOLERANCE)
        return torch.where(is_exact, exact, _interpolate_log_log(radii, self.radii, self.counts))


def compute_distances_in_one_scan(batch: DocumentBatch) -> tuple[PairDistances, Tensor]:
    """Scan all documents once, with no host synchronization.

    Returns:
        The distances, and for each document whether its scan was usable [documents, 1]. If it was not, the document
        needs `scan_until_usable`, and its distances are meaningless.
    """
    points, candidate_filter = build_float32_filter(batch)
    scan = _run_scan(batch, points, *_estimate_scan_range(batch, points))
    del points
    max_count = _MIN_LISTED_FACTOR * int(batch.last_ranks.max()) + _MAX_TIE_COUNT
    distances, is_complete = recompute_closest_pairs(batch, candidate_filter, scan, max_count)
    is_usable = ~(_has_overflowed(batch, scan) | _lists_too_few(batch, scan) | _has_wide_bins(scan))
    return distances, is_complete & is_usable.to(is_complete.device)


def scan_until_usable(batch: DocumentBatch, points: Tensor) -> PairScan | None:
    """Scan a batch of one document, and correct the threshold until the list suffices. None if it never does."""
    thresholds, maxima = _estimate_scan_range(batch, points)
    last_rank = int(batch.last_ranks[0])
    for _ in range(_MAX_SCAN_COUNT):
        scan = _run_scan(batch, points, thresholds, maxima)
        if _has_overflowed(batch, scan):
            fraction = _OVERSAMPLING_FACTOR * last_rank / int(scan.cumulative_counts[0, 0])
            thresholds = scan.squared_distances[:, max(0, int(fraction * scan.squared_distances.shape[1]) - 1)]
        elif _lists_too_few(batch, scan):
            thresholds = scan.edges[:, int((scan.cumulative_counts[0, :-1] < _MIN_LISTED_FACTOR * last_rank).sum())]
        else:
            return _refine_histogram(batch, points, scan) if _has_wide_bins(scan) else scan
    return None


def recompute_closest_pairs(
    batch: DocumentBatch, candidate_filter: CandidateFilter, scan: PairScan, max_count: int | None = None
) -> tuple[PairDistances, Tensor]:
    """Recompute the closest pairs from float64 differences, which also shows whether the filter was too coarse.

    Args:
        batch: The documents.
        candidate_filter: The description of the scanned points.
        scan: Their scan.
        max_count: The most pairs to recompute for a document. None synchronizes to read the required number.

    Returns:
        The distances, and for each document whether `max_count` sufficed [documents, 1].
    """
    scanned, edges = to_float64(scan.squared_distances), to_float64(scan.edges)
    device, cumulative_counts = scanned.device, to_float64(scan.cumulative_counts)
    last_ranks = copy_to_device(batch.last_ranks[:, None], device)
    cutoffs = candidate_filter.get_recompute_cutoffs(scanned, last_ranks)
    required_counts = torch.searchsorted(scanned, cutoffs * (1 + _TIE_TOLERANCE), right=True)
    count = min(scanned.shape[1], int(required_counts.max()) if max_count is None else max_count)
    ranks = torch.arange(1, scanned.shape[1] + 1, device=device)

    pairs, is_padding = scan.pairs[:, :count], ranks[:count] > required_counts
    exact, order = _compute_exact_distances(batch, pairs).masked_fill_(is_padding, math.inf).sort(dim=1, stable=True)
    squared = (exact / candidate_filter.scales).square()
    errors = (squared - scanned.gather(1, order)).abs_().masked_fill_(is_padding, 0)
    exact_counts = candidate_filter.count_verified_pairs(errors, squared, last_ranks, cutoffs.minimum(edges[:, :1]))

    # The list's padding repeats the first edge and its count.
    estimates = torch.cat([scanned.minimum(edges[:, :1]), edges], dim=1)
    radii = candidate_filter.correct_distances(estimates, squared, last_ranks).sqrt() * candidate_filter.scales
    radii[:, :count] = torch.where(ranks[:count] <= exact_counts, exact, radii[:, :count])
    distances = PairDistances(
        exact_counts=exact_counts,
        closest_pairs=pairs.to(device).gather(1, order[:, :, None].expand(-1, -1, 2)),
        radii=radii.cummax(1).values,
        counts=torch.cat([cumulative_counts[:, :1].minimum(ranks), cumulative_counts], dim=1),
    )
    return distances, required_counts <= count


def _run_scan(batch: DocumentBatch, points: Tensor, thresholds: Tensor, maxima: Tensor) -> PairScan:
    return scan_pairs(points, batch.point_counts.tolist(), thresholds, maxima, _get_capacity(batch))


def _get_capacity(batch: DocumentBatch) -> int:
    return _CAPACITY_FACTOR * int(batch.last_ranks.max())


def _has_overflowed(batch: DocumentBatch, scan: PairScan) -> Tensor:
    return scan.cumulative_counts[:, :1] > _get_capacity(batch)


def _lists_too_few(batch: DocumentBatch, scan: PairScan) -> Tensor:
    min_counts = copy_to_device(_MIN_LISTED_FACTOR * batch.last_ranks[:, None], scan.edges.device)
    return scan.cumulative_counts[:, :1] < min_counts


def _has_wide_bins(scan: PairScan) -> Tensor:
    return scan.edges[:, 1:2] >= _MAX_BIN_RATIO * scan.edges[:, :1]


def _estimate_scan_range(batch: DocumentBatch, points: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate each document's threshold and largest squared distance from a sample of its points."""
    samples = [sample_point_indices(count) for count in batch.point_counts.tolist()]
    sample_pair_counts = np.array([math.comb(len(sample), 2) for sample in samples])
    fractions = _OVERSAMPLING_FACTOR * batch.last_ranks / batch.pair_counts
    indices = np.minimum((fractions * sample_pair_counts).astype(np.int64), sample_pair_counts - 1)
    flat_rows = stack_cyclically(samples) + points.shape[1] * np.arange(len(points))[:, None]
    sample = points.flatten(0, 1).index_select(0, copy_to_device(flat_rows.ravel(), points.device))
    squared = compute_squared_distances(sample.unflatten(0, flat_rows.shape))
    maxima = squared.amax(1)
    limits = copy_to_device(np.stack([sample_pair_counts, indices])[:, :, None], points.device)
    squared.masked_fill_(torch.arange(squared.shape[1], device=points.device) >= limits[0], math.inf)
    thresholds = squared.topk(int(indices.max()) + 1, dim=1, largest=False).values.gather(1, limits[1])[:, 0]
    return torch.maximum(thresholds * 1.001, maxima * 1e-20), maxima


def _refine_histogram(batch: DocumentBatch, points: Tensor, scan: PairScan) -> PairScan:
    """Subdivide the bins up to the wide rank, and the median's bin: a tight cluster spreads them over many decades."""
    coarse_edges, coarse_counts = scan.edges, scan.cumulative_counts[0, :-1].cpu().numpy()
    wide_bin, median_bin = np.searchsorted(coarse_counts, [batch.wide_ranks[0], batch.pair_counts[0] / 2]).tolist()
    for low, high in ((0, wide_bin), (max(0, median_bin - 1), median_bin)):
        if low < high:
            fine = scan_pairs(points, [points.shape[1]], coarse_edges[:, low], coarse_edges[:, high], capacity=1)
            start, end = int((scan.edges < fine.edges[0, 0]).sum()), int((scan.edges <= fine.edges[0, -1]).sum())
            edges, counts = (
                torch.cat([coarse[:, :start], inserted, coarse[:, end:]], dim=1)
                for coarse, inserted in ((scan.edges, fine.edges), (scan.cumulative_counts, fine.cumulative_counts))
            )
            scan = replace(scan, edges=edges, cumulative_counts=counts)
    return scan


def _compute_exact_distances(batch: DocumentBatch, pairs: Tensor) -> Tensor:
    """Return float64 [documents, k] for the point indices `pairs` [documents, k, 2]."""
    rows = batch.padded_rows.gather(1, pairs.to(batch.device).flatten(1))
    limit = _CPU_CHUNK_ELEMENTS if rows.is_cpu else _GPU_CHUNK_ELEMENTS
    chunk_size = max(16, limit // batch.states[0].shape[1])
    distances = to_float64(rows[:, ::2])
    for states, document_rows, output in zip(batch.states, rows, distances, strict=True):
        for chunk, chunk_output in zip(document_rows.split(2 * chunk_size), output.split(chunk_size), strict=True):
            endpoints = to_float64(states.index_select(0, chunk))
            torch.linalg.vector_norm(endpoints[::2] - endpoints[1::2], dim=1, out=chunk_output)
    return distances


def _interpolate_log_log(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """`np.interp` for each row, on logarithmic axes."""
    upper = torch.searchsorted(known_x, x, right=True).clamp_(1, known_x.shape[1] - 1)
    indices = torch.cat([upper - 1, upper], dim=1)
    (x0, x1), (y0, y1) = (
        known.gather(1, indices).clamp_min_(1e-300).log_().chunk(2, 1) for known in (known_x, known_y)
    )
    return torch.lerp(y0, y1, ((x.log() - x0) / (x1 - x0)).nan_to_num_(1).clamp_(0, 1)).exp_()
