"""The states draw together, or the predictions fall apart, within a few probes."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from geomcallback.detection.evidence import Anomaly, Evidence, describe_copying

_MAX_PROBE_COUNT = 3  # over which a fall counts as sudden
_REFERENCE_PROBE_COUNT, _RANGE_PROBE_COUNT = 5, 24
_MIN_FALL_BELOW_RANGE = 0.75  # as a fraction of the fall that counts
_MIN_CLOSE_STEP_RATIO = 0.7  # between probes that are further apart, any slope looks steep
_STEEP_FALL_FACTOR = 5 / 3  # on `threshold`, early in a run and between distant probes
_RADIUS_FACTOR = 2
_MIN_IMPROVEMENT = 0.02  # nats; a dimension that falls while the loss improves this much is compression
_LOG_1_25, _LOG_2, _LOG_3 = math.log(1.25), math.log(2), math.log(3)  # ratios of perplexity
_LOSS_TOLERANCE = 0.1  # nats
_NEW_LEVEL_PROBE_COUNT = 8


@dataclass(frozen=True)
class CollapseRule:
    """`threshold` is the fraction by which the dimension must fall, while the held-out loss does not improve."""

    kind: ClassVar = "collapse"
    action: ClassVar = (
        "Roll back to the last healthy checkpoint. Then lower the learning rate, and check the data since that step."
    )
    causes: ClassVar[tuple[str, ...]] = ("loss_spike", "causality_leak", "overfitting", "regression")
    threshold: float = 0.18

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        count = len(evidence.curve) if evidence.probe else 0
        anomalies = (self._detect_since(evidence, index) for index in range(count - 1, 0, -1)[:_MAX_PROBE_COUNT])
        return next(filter(None, anomalies), None)

    def _detect_since(self, evidence: Evidence, onset: int) -> Anomaly | None:
        curve = evidence.curve
        before, now, loss_before = curve.probes[onset - 1], curve.probes[-1], float(curve.loss[onset - 1])
        loss_increase, is_latest = curve.loss[-1] - loss_before, onset == len(curve) - 1
        are_close = before.step >= _MIN_CLOSE_STEP_RATIO * now.step
        if loss_increase < -_MIN_IMPROVEMENT or not (is_latest or are_close) or _is_specializing(evidence, onset):
            return None
        # Sharing windows more widely can itself lower the dimension. Exact windows cannot be at fault.
        level = curve.compute_level(curve.strides * 2 >= curve.strides[-1])
        reference = slice(max(0, onset - _REFERENCE_PROBE_COUNT), onset)
        dimension, radius = _get_typical(level[reference]), _get_typical(curve.radius[reference])
        is_worse = loss_increase > _LOG_1_25
        is_steady = are_close and not (curve.is_from_scratch and now.step < 4 * evidence.settled_step)
        min_fall = max(
            self.threshold * (1 if is_steady or is_worse else _STEEP_FALL_FACTOR) * dimension, 5 * curve.noise
        )
        # A dense curve fluctuates, so a fall at an unchanged loss must also leave the range of the recent levels.
        recent_levels = level[:onset][curve.steps[:onset] >= _MIN_CLOSE_STEP_RATIO * now.step][-_RANGE_PROBE_COUNT:]
        is_in_range = (recent_levels - level[-1] < _MIN_FALL_BELOW_RANGE * min_fall).any()
        has_fallen = dimension - level[-1] > min_fall and not (is_in_range and loss_increase <= _LOSS_TOLERANCE)
        findings = []
        if is_worse or now.step > evidence.settled_step:
            if has_fallen and math.isfinite(before.corr_dim + now.corr_dim):
                findings.append(f"the correlation dimension fell from {before.corr_dim:.2f} to {now.corr_dim:.2f}")
            if curve.radius[-1] * _RADIUS_FACTOR < radius:
                findings.append(
                    f"the recurrence radius fell from {curve.radius[onset - 1]:.3f} to {curve.radius[-1]:.3f}"
                )
        # Rounding can also prevent a fit, so this counts only beside a worse loss.
        if is_worse and now.measured_documents and np.isnan(curve.level[-1]) and np.isfinite(curve.level[onset - 1]):
            findings.append("no dimension can be fitted")
        if loss_increase > _LOG_2 and curve.radius[-1] > _RADIUS_FACTOR * radius:
            findings.append(f"the recurrence radius rose from {curve.radius[onset - 1]:.3f} to {curve.radius[-1]:.3f}")
        if not findings and not (is_latest and loss_increase > _LOG_3):
            return None
        findings.append(f"perplexity went from {before.perplexity:.4g} to {now.perplexity:.4g}")

        def is_resolved(later: Evidence) -> bool:
            curve = later.curve
            if not later.probe or curve.loss[-1] > loss_before + _LOSS_TOLERANCE:
                return False
            is_restored = not ((curve.level[-2:] < dimension - min_fall / 2).any() or curve.radius[-1] < 0.75 * radius)
            has_improved = curve.loss[-1] < loss_before - _LOSS_TOLERANCE
            recent = slice(-_NEW_LEVEL_PROBE_COUNT, None)
            has_new_level = curve.steps[recent][0] > now.step and curve.loss[recent].max() < loss_before
            return bool(is_restored or has_improved or has_new_level)

        return Anomaly(
            onset_step=curve.probes[onset].step,
            last_healthy_step=before.step,
            description=", and ".join(findings) + describe_copying(before, now),
            severity="critical",
            is_resolved=is_resolved,
            loss=float(curve.loss[-1]),
        )


def _is_specializing(evidence: Evidence, onset: int) -> bool:
    """Whether the held-out loss drifted up while the training loss held, as on other data or when overfitting."""
    probes = evidence.curve.probes
    known_losses = [probe.training_loss for probe in probes[onset - 1 :] if math.isfinite(probe.training_loss)]
    if not known_losses or known_losses[-1] > known_losses[0] + _LOSS_TOLERANCE:
        return False
    start_losses = [check.held_out_loss for check in evidence.checks if check.step <= probes[onset - 1].step]
    end_losses = [check.held_out_loss for check in evidence.checks if check.step < probes[-1].step]
    return evidence.measures_builtin_text or (
        bool(start_losses) and end_losses[-1] > start_losses[-1] + _LOSS_TOLERANCE
    )


def _get_typical(values: np.ndarray) -> float:
    """The median, but at most the latest value: a fall must be sudden as well as deep."""
    known = values[np.isfinite(values)]
    return float(min(np.median(known), known[-1])) if len(known) else math.nan
