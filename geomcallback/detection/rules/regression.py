"""Both losses worsen slowly, or in-context copying falls from its peak."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from geomcallback.detection.evidence import Anomaly, Evidence
from geomcallback.detection.trends import find_loss_trend

_RISING_CHECK_COUNT = 6
_MIN_NOISE_MULTIPLE = 4
_MIN_PEAK_ACCURACY = 0.3
_FALLEN_FRACTION, _RECOVERED_FRACTION = 0.5, 0.75  # of the peak accuracy
_FALLEN_PROBE_COUNT = 2


@dataclass(frozen=True)
class RegressionRule:
    """`threshold` is the increase of the held-out loss over its best, in nats."""

    kind: ClassVar = "regression"
    action: ClassVar = (
        "Lower the learning rate, and check the weight decay and the recent data. "
        "If it goes on, roll back to the last healthy checkpoint."
    )
    causes: ClassVar[tuple[str, ...]] = (
        "loss_spike",
        "collapse",
        "causality_leak",
        "attention_logit_growth",
        "logit_drift",
        "overfitting",
    )
    threshold: float = 0.12

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        return _detect_lost_copying(evidence) if evidence.probe else self._detect_rising_losses(evidence)

    def _detect_rising_losses(self, evidence: Evidence) -> Anomaly | None:
        trend = find_loss_trend(evidence, self.threshold)
        if trend is None or len(trend.checks) <= _RISING_CHECK_COUNT:
            return None
        if not min(trend.held_out_change, trend.training_change) > max(
            self.threshold, _MIN_NOISE_MULTIPLE * trend.noise
        ):
            return None
        # A restart of the learning rate or a new data mixture raises both losses at once, and then they fall.
        losses = np.array([(check.held_out_loss, check.training_loss) for check in trend.checks[-_RISING_CHECK_COUNT:]])
        earlier, later = np.split(losses, 2)
        is_rising = (np.median(later, 0) > np.median(earlier, 0) + self.threshold / 6).all()
        was_worse = (earlier[:, 0] > trend.best_loss + self.threshold / 4).all()
        return trend.build_anomaly() if is_rising and was_worse else None


def _detect_lost_copying(evidence: Evidence) -> Anomaly | None:
    probes = evidence.curve.probes
    accuracies = np.array([probe.repetition_accuracy for probe in probes])
    peak = probes[int(np.nan_to_num(accuracies).argmax())]
    limit = _FALLEN_FRACTION * peak.repetition_accuracy
    if not (peak.repetition_accuracy >= _MIN_PEAK_ACCURACY and (accuracies[-_FALLEN_PROBE_COUNT:] < limit).all()):
        return None
    recovered_accuracy = _RECOVERED_FRACTION * peak.repetition_accuracy
    index = int(np.flatnonzero(accuracies >= recovered_accuracy)[-1])
    return Anomaly(
        onset_step=probes[index + 1].step,
        last_healthy_step=probes[index].step,
        description=f"repetition accuracy (in-context copying) has fallen from {peak.repetition_accuracy:.0%} "
        f"at step {peak.step} to {accuracies[-1]:.0%}",
        severity="warning",
        is_resolved=lambda later: later.curve.probes[-1].repetition_accuracy >= recovered_accuracy,
    )
