"""The held-out loss worsens while the training loss improves, as on repeated or replayed data."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from geomcallback.detection.evidence import Anomaly, Evidence
from geomcallback.detection.harm import DEFAULT_MIN_HARM, find_sudden_harm
from geomcallback.detection.trends import describe_doubled_perplexity, find_loss_trend

_MIN_DECREASE = 0.15  # nats, of the training loss and of the predictions' entropy
_MIN_OVERCONFIDENCE = 0.35  # nats by which the held-out loss exceeds that entropy


@dataclass(frozen=True)
class OverfittingRule:
    """`threshold` is the increase of the held-out loss over its best, in nats.

    A changed data mixture also moves the two losses apart, but only memorization makes the model more confident
    on held-out text while it gets worse there.
    """

    kind: ClassVar = "overfitting"
    action: ClassVar = (
        "Check the data loader for repeated epochs, overlapping shards, or data replayed after a resume. "
        "If there are none, stop at the last healthy checkpoint or add data."
    )
    causes: ClassVar[tuple[str, ...]] = ("causality_leak", "loss_spike", "collapse")
    threshold: float = 0.04

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        if evidence.measures_builtin_text:
            return None
        harm = find_sudden_harm(evidence, max(self.threshold, DEFAULT_MIN_HARM))
        if harm and harm.now.trigger_loss < harm.earlier_training_loss - _MIN_DECREASE:
            escalate = partial(describe_doubled_perplexity, harm.baseline_loss)
            return harm.build_anomaly("the training loss fell abruptly", escalate)
        trend = find_loss_trend(evidence, self.threshold)
        if trend is None or not (trend.training_change < -_MIN_DECREASE and trend.entropy_change < -_MIN_DECREASE):
            return None
        now = trend.checks[-1]
        return trend.build_anomaly() if now.held_out_loss - now.predictive_entropy > _MIN_OVERCONFIDENCE else None
