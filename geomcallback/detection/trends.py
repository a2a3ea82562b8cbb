"""Slow changes in the scheduled health checks, which the `overfitting` and `regression` rules share."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from geomcallback.detection.evidence import Anomaly, Evidence
from geomcallback.history.records import HealthRecord

_WINDOW = 3  # checks that are averaged
_CRITICAL_INCREASE = math.log(2)


@dataclass(frozen=True, kw_only=True)
class LossTrend:
    """The change from the checks around the best held-out loss to the latest ones, in nats.

    Attributes:
        checks: The scheduled checks from the best one to the latest.
        best_loss: The mean held-out loss around the best check.
        noise: The check-to-check standard deviation of the held-out loss.
    """

    checks: list[HealthRecord]
    best_loss: float
    noise: float
    held_out_change: float
    training_change: float
    entropy_change: float

    def build_anomaly(self) -> Anomaly:
        """Return a warning that ends when the loss is back, and becomes critical when perplexity has doubled."""
        best, now = self.checks[0], self.checks[-1]
        tolerable_loss = self.best_loss + self.held_out_change / 3
        index = max(index for index, check in enumerate(self.checks[:-1]) if check.held_out_loss <= tolerable_loss)
        description = (
            f"the held-out loss has risen from {best.held_out_loss:.3f} at step {best.step} to {now.held_out_loss:.3f}"
        )
        if math.isfinite(best.training_loss):
            description += f", while the training loss went from {best.training_loss:.3f} to {now.training_loss:.3f}"

        return Anomaly(
            onset_step=self.checks[index + 1].step,
            last_healthy_step=self.checks[index].step,
            description=description,
            severity="warning",
            is_resolved=lambda later: float(np.mean(_list_recent_losses(later))) <= self.best_loss,
            get_escalation=partial(describe_doubled_perplexity, self.best_loss),
        )


def find_loss_trend(evidence: Evidence, min_increase: float) -> LossTrend | None:
    """Return the trend if the latest checks lie `min_increase` above the best on average, and each half as much."""
    checks = evidence.scheduled_checks if evidence.health and evidence.health.is_scheduled else []
    if len(checks) < 2 * _WINDOW:
        return None
    values = np.array([(check.held_out_loss, check.training_loss, check.predictive_entropy) for check in checks])
    means = np.lib.stride_tricks.sliding_window_view(values, _WINDOW, axis=0).mean(2)
    start = int(means[:-_WINDOW, 0].argmin())
    baseline = np.where(np.isnan(means[start]), values[start + 1], means[start])  # step 0 has no training loss
    held_out_change, training_change, entropy_change = (means[-1] - baseline).tolist()
    if held_out_change < min_increase or values[-_WINDOW:, 0].min() < baseline[0] + min_increase / 2:
        return None
    return LossTrend(
        checks=checks[start + int(values[start : start + _WINDOW, 0].argmin()) :],
        best_loss=float(baseline[0]),
        noise=evidence.estimate_loss_noise(evidence.step),
        held_out_change=held_out_change,
        training_change=training_change,
        entropy_change=entropy_change,
    )


def describe_doubled_perplexity(best_loss: float, evidence: Evidence) -> str | None:
    """Return an escalation if the held-out perplexity has stayed at twice that of `best_loss`."""
    losses = _list_recent_losses(evidence)
    return f"the held-out loss is {losses[-1]:.3f}" if min(losses) > best_loss + _CRITICAL_INCREASE else None


def _list_recent_losses(evidence: Evidence) -> list[float]:
    return [check.held_out_loss for check in evidence.scheduled_checks[-_WINDOW:]]
