"""Self-similarity, Hurst and Joseph exponents, as defined by Alabdulmohsin and others (arXiv 2402.01825)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby, pairwise
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from geomcallback.geometry.arrays import to_float_array

if TYPE_CHECKING:
    from torch import Tensor

MIN_SERIES_LENGTH = 128
_MIN_SCALE, _MAX_SCALE = 25, 300  # the published range
_SCALE_COUNT = 10
_LARGE_SAMPLE_SIZE = 1_000_000  # from this many values, self-similarity uses the smaller published tolerance
_RESAMPLE_COUNT = 200
_MIN_UNIT_COUNT = 8  # for the bootstrap; fewer documents are split into segments


@dataclass(frozen=True)
class Exponents:
    """Exponents of a series of increments, each 0.5 for a long series without memory.

    Attributes:
        self_similarity: The rate at which the fraction of near-zero displacements falls with the scale.
        hurst: The rescaled-range slope, corrected for its small-sample bias.
        joseph: The rate at which the standard deviation of displacements grows with the scale.
        hurst_published: The uncorrected slope, for comparison with the paper.
    """

    self_similarity: float
    hurst: float
    joseph: float
    hurst_published: float


@dataclass(frozen=True)
class FractalExponents(Exponents):
    """The exponents with their bootstrap `stderr`, and those of the `shuffled` values, which show the bias alone."""

    stderr: Exponents
    shuffled: Exponents


def fractal_exponents(series: "Sequence[ArrayLike] | np.ndarray | Tensor") -> FractalExponents:
    """Estimate the fractal exponents of one or more series, pooled.

    Args:
        series: Increments, shaped [length] or [documents, length]. Documents may differ in length.

    Returns:
        The exponents, their standard errors and their shuffled baselines.

    Raises:
        ValueError: If a series has fewer than 128 values, is not finite or is constant.
    """
    documents = _standardize_series(series)
    max_scale = min(_MAX_SCALE, min(map(len, documents)) // 2)
    scales = tuple(np.unique(np.geomspace(_MIN_SCALE, max_scale, _SCALE_COUNT).round().astype(int)).tolist())
    generator = np.random.default_rng(0)
    sums = _compute_unit_sums(documents, scales)
    draw_counts = generator.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), _RESAMPLE_COUNT)
    resampled = _compute_exponents(np.tensordot(draw_counts, sums, 1), scales)
    shuffled_sums = _compute_unit_sums([generator.permutation(document) for document in documents], scales)
    return FractalExponents(
        **vars(Exponents(*_compute_exponents(sums.sum(0), scales).tolist())),
        stderr=Exponents(*np.ma.masked_invalid(resampled).std(1, ddof=1).filled(np.nan).tolist()),
        shuffled=Exponents(*_compute_exponents(shuffled_sums.sum(0), scales).tolist()),
    )


def _standardize_series(series: "Sequence[ArrayLike] | np.ndarray | Tensor") -> list[np.ndarray]:
    rows = [to_float_array(row) for row in (series if len(series) and np.ndim(series[0]) else [series])]
    for index, row in enumerate(rows):
        if row.ndim != 1 or len(row) < MIN_SERIES_LENGTH:
            raise ValueError(
                f"series {index} needs at least {MIN_SERIES_LENGTH} values, but has shape {list(row.shape)}"
            )
        if not np.isfinite(row).all():
            raise ValueError(f"series {index} is not finite: it holds NaN or infinity")
        if np.ptp(row) == 0:
            raise ValueError(f"series {index} is constant, so it has no exponents")
    return [(row - row.mean()) / row.std() for row in rows]


def _compute_unit_sums(documents: list[np.ndarray], scales: tuple[int, ...]) -> np.ndarray:
    """Return [unit, statistic, scale]. The sums are additive over units, which makes resampling a matrix product."""
    tolerance = 0.005 if sum(map(len, documents)) >= _LARGE_SAMPLE_SIZE else 0.05
    segment_count = -(-_MIN_UNIT_COUNT // len(documents))
    group_sums = []
    for _, group in groupby(documents, len):
        increments = np.stack(list(group))
        paths = np.pad(increments.cumsum(1), ((0, 0), (1, 0)))
        sums = np.zeros((len(increments), segment_count, 6, len(scales)))
        for column, scale in enumerate(scales):
            displacements, ranges = paths[:, scale:] - paths[:, :-scale], _compute_rescaled_ranges(increments, scale)
            for index, segment in enumerate(_split_columns(displacements, segment_count)):
                sums[:, index, 0, column] = segment.shape[1]
                moments = (np.abs(segment) <= tolerance).sum(1), segment.sum(1), np.vecdot(segment, segment)
                sums[:, index, 1:4, column] = np.transpose(moments)
            for index, segment in enumerate(_split_columns(ranges, segment_count)):
                sums[:, index, 4:, column] = np.transpose([(segment > 0).sum(1), segment.sum(1)])
        group_sums.append(sums.reshape(-1, 6, len(scales)))
    return np.concatenate(group_sums)


def _split_columns(values: np.ndarray, segment_count: int) -> list[np.ndarray]:
    bounds = (-(-index * values.shape[1] // segment_count) for index in range(segment_count + 1))
    return [values[:, start:end] for start, end in pairwise(bounds)]


def _compute_rescaled_ranges(increments: np.ndarray, scale: int) -> np.ndarray:
    """Return [documents, blocks]: R/S of each complete block of `scale` increments; zero for a constant block."""
    blocks = increments[:, : increments.shape[1] // scale * scale].reshape(len(increments), -1, scale)
    centred = blocks - blocks.mean(2, keepdims=True)
    deviations = np.sqrt(np.vecdot(centred, centred) / scale)
    return np.ptp(centred.cumsum(2), axis=2) / np.where(deviations > 1e-9, deviations, np.inf)


def _compute_exponents(sums: np.ndarray, scales: tuple[int, ...]) -> np.ndarray:
    count, near_zero_count, total, squared_total, block_count, range_total = np.moveaxis(sums, -2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        self_similarity = -_fit_log_log_slope(near_zero_count / count, scales)
        biased_hurst = _fit_log_log_slope(range_total / block_count, scales)
        joseph = _fit_log_log_slope(squared_total / count - (total / count) ** 2, scales) / 2
        return np.stack([self_similarity, np.interp(biased_hurst, *_simulate_bias(scales)), joseph, biased_hurst])


def _fit_log_log_slope(values: np.ndarray, scales: tuple[int, ...]) -> np.ndarray:
    """Fit along the last axis, over the scales at which the value is positive."""
    is_valid = values > 0
    x = np.log(scales) - (is_valid * np.log(scales)).sum(-1, keepdims=True) / is_valid.sum(-1, keepdims=True)
    return (is_valid * x * np.log(np.where(is_valid, values, 1))).sum(-1) / (is_valid * x * x).sum(-1)


@lru_cache
def _simulate_bias(scales: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the uncorrected slopes at `scales` on noise with known Hurst exponents, and those exponents."""
    true_exponents = np.array([0.02, 0.2, 0.4, 0.6, 0.75, 0.87, 0.99])
    mean_ranges = []
    for hurst in true_exponents:
        noise = _generate_fractional_noise(hurst, 64, 1024, np.random.default_rng(1))
        mean_ranges.append([_compute_rescaled_ranges(noise, scale).mean() for scale in scales])
    return _fit_log_log_slope(np.array(mean_ranges), scales), true_exponents


def _generate_fractional_noise(hurst: float, row_count: int, length: int, generator: np.random.Generator) -> np.ndarray:
    """Generate exact fractional Gaussian noise, by embedding its covariance in a circulant matrix."""
    lags = np.arange(length + 1.0)
    covariance = 0.5 * np.diff(np.abs(np.append(-1, np.append(lags, length + 1))) ** (2 * hurst), 2)
    spectrum = np.fft.rfft(np.concatenate([covariance, covariance[-2:0:-1]])).real.clip(0)
    white_spectrum = np.fft.rfft(generator.standard_normal((row_count, 2 * length)))
    return np.fft.irfft(white_spectrum * np.sqrt(spectrum))[:, :length]
