"""One pass over all pairs of each document's points: a histogram of their distances, and a list of the closest."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from geomkernels.backend import Backend, select_device, should_use_triton, validate_shape
from geomkernels.pair_scan_torch import EDGE_COUNT, PairBins, scan_by_binning, scan_by_sorting
from geomkernels.precision import force_float32_matmul

_MAX_FLOAT32_BITS = 0x7F7FFFFF
_MIN_TRITON_POINT_COUNT = 1025


@dataclass(frozen=True)
class PairScan:
    """The result of `scan_pairs`, on the device of its points. The first dimension is the document.

    Attributes:
        edges: float32 [documents, edge_count]: ascending squared distances. The first is the threshold.
        cumulative_counts: int64 [documents, edge_count]: the number of pairs below each edge.
        pairs: int64 [documents, listed, 2]: the indices of the pairs below the threshold, the smaller first.
        squared_distances: float32 [documents, listed]: their squared distances as the scan rounded them, ascending.
            Infinity marks padding, for which `pairs` holds valid but arbitrary indices.
    """

    edges: Tensor
    cumulative_counts: Tensor
    pairs: Tensor
    squared_distances: Tensor


def scan_pairs(
    points: Tensor,
    point_counts: Sequence[int],
    thresholds: Tensor,
    maxima: Tensor,
    capacity: int,
    backend: Backend = "auto",
) -> PairScan:
    """Count each document's squared distances in logarithmic bins, and list those below its threshold.

    There is no host synchronization. Distances come from inner products, so centre each document first. The Triton
    kernel rounds float32 points to float16; float64 points are always scanned in float64.

    Args:
        points: float32 or float64 [documents, max_point_count, width], with entries from -1 to 1.
        point_counts: How many leading points of each document to scan.
        thresholds: [documents]: the first edge, as a squared distance.
        maxima: [documents]: a squared distance that the last edge reaches.
        capacity: The most pairs to list for a document. If more lie below its threshold, an arbitrary subset is
            listed, and `cumulative_counts[:, 0]` exceeds `capacity`.
        backend: "triton" and "torch" force an implementation.

    Raises:
        ValueError: If the shapes do not match, or a point count or `capacity` is out of range.
    """
    validate_shape("points", points, documents=len(point_counts), max_point_count=None, width=None)
    validate_shape("thresholds", thresholds, documents=len(points))
    validate_shape("maxima", maxima, documents=len(points))
    _, max_point_count, width = points.shape
    if not all(0 <= count <= max_point_count for count in point_counts):
        raise ValueError(f"point_counts must be from 0 to {max_point_count}, but are {list(point_counts)}")
    if capacity < 1:
        raise ValueError(f"capacity must be at least 1, but is {capacity}")
    bins, is_large = _build_bins(thresholds, maxima), max_point_count >= _MIN_TRITON_POINT_COUNT
    lengths = torch.tensor(point_counts, dtype=torch.int32, device="cpu").to(points.device, non_blocking=True)
    if points.dtype == torch.float32 and should_use_triton(
        backend, points.device, is_large, "geomkernels.pair_scan_triton", width
    ):
        from geomkernels.pair_scan_triton import scan_with_triton

        with select_device(points.device) as capability:
            counts, squared_distances, flat_indices = scan_with_triton(points, lengths, bins, capacity, capability)
    else:
        with force_float32_matmul(points.device):
            scan = scan_by_binning if points.is_cpu else scan_by_sorting
            counts, squared_distances, flat_indices = scan(points, lengths, bins, capacity)
    squared_distances, order = squared_distances.sort(dim=1)
    flat_indices = flat_indices.gather(1, order)
    pairs = torch.stack([flat_indices // max_point_count, flat_indices % max_point_count], dim=2)
    return PairScan(bins.edges, counts, pairs, squared_distances)


def _build_bins(thresholds: Tensor, maxima: Tensor) -> PairBins:
    """A positive float's bits grow like its logarithm, so a shift gives logarithmic bins with exact edges."""
    bounds = torch.stack([thresholds, maxima]).float().nan_to_num_(0)
    base, last = bounds.view(torch.int32).clamp_min(0).long()[:, :, None]
    indices = torch.arange(EDGE_COUNT, device=thresholds.device)
    min_bin_width = (last - base) // (EDGE_COUNT - 1)
    shift = (min_bin_width >> indices[:32] > 0).sum(1, keepdim=True)  # its bit length
    edges = (base + (indices << shift)).clamp_max_(_MAX_FLOAT32_BITS).int().view(torch.float32)
    return PairBins(base[:, 0].int(), shift[:, 0].int(), edges)
