"""Detects from its states whether a text loops, and at which position the loop begins."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from geomcallback.errors import NoFitError, NonFiniteError
from geomcallback.geometry.dimension import DimensionFit, fit_documents

# Measured in docs/degeneration.md. `corr_dim` itself misses short loops, whose pairs lie in one cluster.
_MIN_RECURRENCE_RADIUS = 0.1
_MIN_WIDE_DIMENSION = 3.0
_MAX_REPEATED_FRACTION = 1 / 3
_MIN_WINDOW_LENGTH = 64
_MAX_PREFIX_COUNT = 32


@dataclass(frozen=True)
class SegmentStatistics:
    """The geometry of positions `start:end`. The fitted values are NaN where no fit exists.

    `repeated_share` is the fraction of positions whose window of tokens occurred earlier.
    """

    start: int
    end: int
    corr_dim: float
    corr_dim_wide: float
    recurrence_radius: float
    repeated_share: float

    @classmethod
    def from_fit(cls, fit: DimensionFit | None, start: int, end: int, distinct_count: int) -> "SegmentStatistics":
        """Summarize the `fit` of the `distinct_count` distinct positions in `start:end`."""
        values = (fit.dimension, fit.dimension_wide, fit.recurrence_radius) if fit else (math.nan,) * 3
        return cls(start, end, *values, 1 - distinct_count / (end - start))

    @property
    def degenerate(self) -> bool:
        """Whether the segment loops, by fixed thresholds that hold for a trained model."""
        return self._violates_thresholds(_MIN_RECURRENCE_RADIUS, _MIN_WIDE_DIMENSION, _MAX_REPEATED_FRACTION)

    def is_degenerate_relative_to(self, normal: "SegmentStatistics") -> bool:
        """Return whether the segment loops compared with `normal` text under the same model, which may be untrained."""
        return self._violates_thresholds(
            normal.recurrence_radius / 3, normal.corr_dim_wide / 2, normal.repeated_share + _MAX_REPEATED_FRACTION
        )

    def _violates_thresholds(self, min_radius: float, min_dimension: float, max_repeated_fraction: float) -> bool:
        return (
            self.recurrence_radius < min_radius
            or self.corr_dim_wide < min_dimension
            or self.repeated_share > max_repeated_fraction
        )


@dataclass(frozen=True)
class DegenerationProfile:
    """The geometry of a text along its length.

    Attributes:
        whole: The statistics of the whole text.
        prefixes: The growing-prefix curve, of at most 32 segments.
        windows: The moving-window curve, at steps of a quarter window.
        degenerate: Whether the whole text loops.
        collapsed_at: The middle position of the first degenerate window, or None.
    """

    whole: SegmentStatistics
    prefixes: tuple[SegmentStatistics, ...]
    windows: tuple[SegmentStatistics, ...]
    degenerate: bool
    collapsed_at: int | None


def degeneration_profile(states: Tensor, window: int = 256, distinct: np.ndarray | None = None) -> DegenerationProfile:
    """Compute the growing-prefix and moving-window curves of one text.

    Args:
        states: [positions, width].
        window: The length of the moving window.
        distinct: The ascending positions to fit; all of them by default.

    Returns:
        Both curves, and whether and where the text loops.

    Raises:
        ValueError: If `window` is below 64.
        NonFiniteError: If `states` holds NaN or infinity.
    """
    if window < _MIN_WINDOW_LENGTH:
        raise ValueError(f"window must be at least {_MIN_WINDOW_LENGTH} tokens, not {window}")
    length = len(states)
    window = min(window, length)
    positions = np.arange(length) if distinct is None else distinct

    def fit_segments(bounds: list[tuple[int, int]]) -> tuple[SegmentStatistics, ...]:
        rows = [positions[(start <= positions) & (positions < end)] - start for start, end in bounds]
        fits = fit_documents([states[start:end] for start, end in bounds], rows)
        for fit in fits:
            if isinstance(fit, NonFiniteError):
                raise fit
        return tuple(
            SegmentStatistics.from_fit(None if isinstance(fit, NoFitError) else fit, start, end, len(segment_rows))
            for fit, (start, end), segment_rows in zip(fits, bounds, rows, strict=True)
        )

    ends = [*range(window, length, window // 4), length]
    windows = fit_segments([(end - window, end) for end in ends])
    prefixes = fit_segments([(0, end) for end in ends[:: -math.ceil(len(ends) / _MAX_PREFIX_COUNT)][::-1]])
    collapsed_at = next(((segment.start + segment.end) // 2 for segment in windows if segment.degenerate), None)
    return DegenerationProfile(prefixes[-1], prefixes, windows, prefixes[-1].degenerate, collapsed_at)
