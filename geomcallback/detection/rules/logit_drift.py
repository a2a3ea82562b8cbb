"""The mean output logit drifts to where the training dtype cannot resolve the differences between logits."""

from dataclasses import dataclass
from typing import ClassVar

from geomcallback.detection.evidence import Anomaly, Evidence

_MIN_GROWTH = 2  # over the run's first value; a pretrained model can start with a large offset


@dataclass(frozen=True)
class LogitDriftRule:
    """`threshold` is the spacing of the training dtype at the mean logit, in nats.

    Rounding to a spacing of s adds about s^2 / 24 to the loss. bfloat16 reaches 0.5 at a mean logit of 64.
    """

    kind: ClassVar = "logit_drift"
    action: ClassVar = "Add z-loss, centre the output embeddings, or compute the logits in float32."
    causes: ClassVar[tuple[str, ...]] = ("loss_spike",)
    threshold: float = 0.5

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        checks = evidence.checks
        if not evidence.health or len(checks) < 2:
            return None
        first, now = checks[0], checks[-1]
        if not (now.logit_spacing >= self.threshold and abs(now.mean_logit) > _MIN_GROWTH * abs(first.mean_logit)):
            return None
        return Anomaly(
            onset_step=now.step,
            last_healthy_step=checks[-2].step,
            description=f"the training dtype resolves logits only in steps of {now.logit_spacing:g}: the mean "
            f"output logit has drifted from {first.mean_logit:.4g} at step {first.step} to {now.mean_logit:.4g}",
            severity="warning",
            is_resolved=lambda later: later.checks[-1].logit_spacing < self.threshold / 2,
        )
