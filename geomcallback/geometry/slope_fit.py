"""Fits the correlation integral's slopes on the device, and reads the results after one transfer."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from geomcallback.geometry.document_batch import DocumentBatch, copy_to_device, gather_clamped
from geomcallback.geometry.pairs import PairDistances
from geomcallback.geometry.records import CorrelationIntegral

FIRST_RANK = 10
_RADIUS_COUNT = 64
_PLOTTED_RADIUS_COUNT = 32
_SCALAR_COUNT = 6
_STDERR_BLOCK_COUNT = 32


@dataclass(frozen=True)
class DimensionFit:
    """The correlation dimension of a set of points, and its companions.

    Attributes:
        dimension: The slope of the correlation integral from r(10) to r((points - 1) // 2).
        dimension_wide: The same slope up to r(min(50 * points, a tenth of all pairs)).
        recurrence_radius: The last radius of `dimension`'s range over the median distance.
        r_squared: The coefficient of determination of `dimension`'s fit.
        points: The number of distinct points.
        integral: The correlation integral, for a plot.
        closest_pairs: [(points - 1) // 2, 2]: row indices into the input, nearest first.
        closest_distances: Their exact distances.
    """

    dimension: float
    dimension_wide: float
    recurrence_radius: float
    r_squared: float
    points: int
    integral: CorrelationIntegral = field(repr=False)
    closest_pairs: np.ndarray = field(repr=False, compare=False)
    closest_distances: np.ndarray = field(repr=False, compare=False)

    @cached_property
    def dimension_stderr(self) -> float:
        """The standard error of `dimension`, computed on first use. It excludes the bias of a finite sample.

        A trajectory that passes near an earlier segment gives a whole run of close pairs, so pairs are not
        independent. They are clustered by the two blocks of consecutive rows that they join, which requires the
        rows of a time series to be in time order.
        """
        radii = np.geomspace(self.integral.fit_from, self.integral.fit_to, _RADIUS_COUNT)
        weights = np.log(radii) - np.log(radii).mean()
        weights /= weights @ weights
        first_row = self.closest_pairs.min()
        blocks = (self.closest_pairs - first_row) * _STDERR_BLOCK_COUNT // (self.closest_pairs.max() - first_row + 1)
        histograms = np.zeros((_STDERR_BLOCK_COUNT, _STDERR_BLOCK_COUNT, _RADIUS_COUNT))
        np.add.at(histograms, (*blocks.T, np.searchsorted(radii[:-1] * (1 + 1e-12), self.closest_distances)), 1)
        cluster_counts = histograms.reshape(-1, _RADIUS_COUNT).cumsum(1)
        counts = cluster_counts.sum(0)
        # Where a few clusters dominate, the linearized variance is too small and the jackknife's too large.
        linearized = np.square(cluster_counts / counts @ weights).sum()
        jackknife = np.square(np.log((counts - cluster_counts).clip(1) / counts) @ weights).sum()
        return float(math.sqrt(math.sqrt(linearized * jackknife)))


def compute_fit_table(batch: DocumentBatch, distances: PairDistances) -> Tensor:
    """Fit every document with no host synchronization. Returns one float64 row each, for `parse_fit_row`."""
    device, pair_counts = distances.radii.device, batch.pair_counts
    ranks = [
        np.full(len(pair_counts), FIRST_RANK),
        batch.last_ranks,
        batch.wide_ranks,
        pair_counts,
        (pair_counts + 1) / 2,
    ]
    rank_table = copy_to_device(np.column_stack(ranks), device)
    first, last, wide, largest, median = distances.get_radii(rank_table).split(1, dim=1)
    smallest = gather_clamped(distances.radii, (distances.radii == 0).sum(1, keepdim=True))
    log_radii = torch.stack([_space_logarithms(first, end, _RADIUS_COUNT) for end in (last, wide)], dim=1)
    plotted = _space_logarithms(smallest, largest, _PLOTTED_RADIUS_COUNT).exp_()
    counts = distances.count_pairs_within(torch.cat([log_radii.exp().flatten(1), plotted], dim=1))
    log_counts = counts[:, :-_PLOTTED_RADIUS_COUNT].log().view_as(log_radii)

    x, y = (values - values.mean(2, keepdim=True) for values in (log_radii, log_counts))
    covariances = (x * y).sum(2)
    slopes = covariances / x.square().sum(2)
    r_squared = slopes * covariances / y.square().sum(2)
    fractions = counts[:, -_PLOTTED_RADIUS_COUNT:] / rank_table[:, 3:4]
    pairs = distances.closest_pairs[:, : int(batch.last_ranks.max())]
    closest = torch.cat([distances.radii[:, : pairs.shape[1], None], pairs], dim=2).flatten(1)
    return torch.cat([slopes, last / median, r_squared[:, :1], first, last, plotted, fractions, closest], dim=1)


def parse_fit_row(values: np.ndarray, rows: np.ndarray) -> DimensionFit | None:
    """Read one row of `compute_fit_table` for the document with `rows`. None if the fitted range is empty."""
    scalars, plotted, closest = np.split(values, [_SCALAR_COUNT, _SCALAR_COUNT + 2 * _PLOTTED_RADIUS_COUNT])
    dimension, dimension_wide, recurrence_radius, r_squared, first, last = scalars.tolist()
    if not 0 < first < last * (1 - 1e-6):
        return None
    radii, fractions = plotted.reshape(2, -1).tolist()
    closest = closest.reshape(-1, 3)[: (len(rows) - 1) // 2]
    return DimensionFit(
        dimension=dimension,
        dimension_wide=dimension_wide,
        recurrence_radius=recurrence_radius,
        r_squared=r_squared,
        points=len(rows),
        integral=CorrelationIntegral(tuple(radii), tuple(fractions), first, last),
        closest_pairs=rows[closest[:, 1:].astype(np.int64)],
        closest_distances=closest[:, 0].copy(),
    )


def _space_logarithms(start: Tensor, end: Tensor, count: int) -> Tensor:
    """Return [documents, count] evenly spaced logarithms from `start` to `end`, which are [documents, 1]."""
    return torch.lerp(start.log(), end.log(), torch.linspace(0, 1, count, dtype=start.dtype, device=start.device))
