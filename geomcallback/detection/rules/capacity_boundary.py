"""A sustained rise of the dimension from a settled level, late in training, while perplexity improves or holds."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from geomcallback.detection.curve import Curve
from geomcallback.detection.evidence import Anomaly, Evidence, describe_copying

_MIN_RISE_SIGMAS = 6
_SUSTAINED_PROBE_COUNT = 4
_MIN_BASELINE_PROBE_COUNT, _MAX_BASELINE_PROBE_COUNT = 5, 12
_ONSET_CANDIDATE_COUNT = 24
_PEAK_STEP_RATIO = 0.7
_MAX_LOSS_INCREASE = math.log(1.03)
# The second stage's rise comes while the loss still falls fast. These are fractions of its whole decrease.
_MAX_PROGRESS, _MAX_PROGRESS_AFTER_COMPRESSION = 0.05, 0.2
_MAX_PRIOR_TREND = 0.4  # the baseline's slope, as a fraction of that of the rise


@dataclass(frozen=True)
class CapacityBoundaryRule:
    """`threshold` is the rise of the dimension. The late rises in the paper are 0.8 and more."""

    kind: ClassVar = "capacity_boundary"
    action: ClassVar = (
        "Keep the last healthy checkpoint, and compare it with later ones on your own tasks. "
        "To train further, lower the learning rate or use a wider model."
    )
    causes: ClassVar[tuple[str, ...]] = ("collapse", "loss_spike")
    threshold: float = 0.55

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        curve = evidence.curve
        if not evidence.probe or len(curve) < _MIN_BASELINE_PROBE_COUNT + _SUSTAINED_PROBE_COUNT:
            return None
        # Only values from about the present stride are compared.
        level = curve.compute_level(np.abs(np.log2(curve.strides / curve.strides[-1])) <= 1)
        ends = np.flatnonzero(curve.steps[:-_SUSTAINED_PROBE_COUNT] >= curve.steps[-1] / 3)
        recent_level = level[-_SUSTAINED_PROBE_COUNT:].mean()
        if not len(ends) or not recent_level - np.fmin.reduce(level[ends[0] // 2 :]) >= self.threshold:
            return None
        candidates = ends[:: -math.ceil(len(ends) / _ONSET_CANDIDATE_COUNT)]
        return next(filter(None, (self._detect_after(evidence, level, int(end)) for end in candidates)), None)

    def _detect_after(self, evidence: Evidence, level: np.ndarray, end: int) -> Anomaly | None:
        """Test for a rise from the baseline that ends at the probe `end`."""
        curve, recent = evidence.curve, slice(-_SUSTAINED_PROBE_COUNT, None)
        steps = curve.steps
        before = np.flatnonzero((steps >= max(steps[end] / 2, evidence.settled_step)) & (steps <= steps[end]))
        before = before[np.isfinite(level[before])]
        max_progress = _MAX_PROGRESS_AFTER_COMPRESSION if evidence.has_compressed else _MAX_PROGRESS
        if len(before) < _MIN_BASELINE_PROBE_COUNT or (
            curve.is_from_scratch and curve.compute_progress_since(steps[end] / 2) > max_progress
        ):
            return None
        baseline = before[-_MAX_BASELINE_PROBE_COUNT:]
        baseline_mean, baseline_std = level[baseline].mean(), max(curve.noise, level[baseline].std(ddof=1))
        stderr = baseline_std * math.sqrt(1 / _SUSTAINED_PROBE_COUNT + 1 / len(baseline))
        min_rise, rise = max(self.threshold, _MIN_RISE_SIGMAS * stderr), level[recent].mean() - baseline_mean
        if (
            rise < min_rise
            or level[recent].min() - baseline_mean < min_rise / 2
            or level[recent].mean() - _get_earlier_peak(curve, level, end) < min_rise / 2
            or _get_max_slope(curve, level, before) > _MAX_PRIOR_TREND * rise / (steps[recent].mean() - steps[end])
            or np.median(curve.loss[recent]) > np.median(curve.loss[baseline]) + _MAX_LOSS_INCREASE
        ):
            return None
        index = int(np.flatnonzero(level[:-_SUSTAINED_PROBE_COUNT] <= baseline_mean + curve.noise / 2)[-1])
        healthy, now = curve.probes[index], curve.probes[-1]
        return Anomaly(
            onset_step=curve.probes[index + 1].step,
            last_healthy_step=healthy.step,
            description=f"the correlation dimension has risen from {healthy.corr_dim:.2f} to {now.corr_dim:.2f} and "
            f"stayed up, while perplexity went from {healthy.perplexity:.4g} to {now.perplexity:.4g}. The model "
            f"may have run out of capacity{describe_copying(healthy, now)}{_describe_health(evidence, healthy.step)}",
            severity="critical",
            is_resolved=lambda later: bool(later.curve.level[recent].max() < baseline_mean + min_rise / 3),
        )


def _get_earlier_peak(curve: Curve, level: np.ndarray, end: int) -> float:
    """The highest sustained level shortly before the probe `end`. A curve that only returns to it has not risen."""
    is_recent = curve.steps[: end + 1] >= _PEAK_STEP_RATIO * curve.steps[end]
    levels = level[: end + 1][is_recent & np.isfinite(level[: end + 1])]
    count = min(_SUSTAINED_PROBE_COUNT, len(levels))
    return float(np.convolve(levels, np.ones(count) / count, "valid").max()) if count else -math.inf


def _get_max_slope(curve: Curve, level: np.ndarray, indices: np.ndarray) -> float:
    """The least-squares slope of `level` at `indices`, plus two standard errors."""
    offsets = curve.steps[indices] - curve.steps[indices].mean()
    return float(offsets @ level[indices] / (offsets @ offsets) + 2 * curve.noise / np.linalg.norm(offsets))


def _describe_health(evidence: Evidence, healthy_step: int) -> str:
    earlier = [check for check in evidence.checks if check.step <= healthy_step]
    if not earlier:
        return ""
    before, now = earlier[-1], evidence.checks[-1]
    changes = {
        "the largest attention logit": (before.max_attention_logit, now.max_attention_logit),
        "the mean output logit": (before.mean_logit, now.mean_logit),
    }
    parts = [
        f"{name} went from {old:.4g} to {new:.4g}" for name, (old, new) in changes.items() if math.isfinite(old + new)
    ]
    return f". From step {before.step} to {now.step}, {' and '.join(parts)}" if parts else ""
