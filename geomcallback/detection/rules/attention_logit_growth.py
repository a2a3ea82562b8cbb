"""The largest attention logit grows, which precedes a divergence."""

from dataclasses import dataclass
from typing import ClassVar

from geomcallback.detection.evidence import Anomaly, Evidence

_MIN_GROWTH = 4  # over the run's first value; a pretrained model can start far above `threshold`
_SUSTAINED_CHECK_COUNT = 2
_RESOLVED_FRACTION = 0.5


@dataclass(frozen=True)
class AttentionLogitGrowthRule:
    """`threshold` is the logit that two checks in a row must exceed.

    Runs without warm-up can pass 100 and level off there. Those that passed 250 ended worse than at a lower rate.
    """

    kind: ClassVar = "attention_logit_growth"
    action: ClassVar = "Lower the learning rate, or add QK-norm or more weight decay."
    causes: ClassVar[tuple[str, ...]] = ("loss_spike", "causality_leak")
    threshold: float = 250.0

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        checks = evidence.checks
        if not evidence.health or len(checks) <= _SUSTAINED_CHECK_COUNT:
            return None
        first, now = checks[0], checks[-1]
        limit = max(self.threshold, _MIN_GROWTH * first.max_attention_logit)
        if not all(check.max_attention_logit > limit for check in checks[-_SUSTAINED_CHECK_COUNT:]):
            return None
        index = max(index for index, check in enumerate(checks) if not check.max_attention_logit > limit)
        return Anomaly(
            onset_step=checks[index + 1].step,
            last_healthy_step=checks[index].step,
            description=f"the largest attention logit is above {limit:.4g}: it has grown from "
            f"{first.max_attention_logit:.4g} at step {first.step} to {now.max_attention_logit:.4g}, "
            f"in layer {now.attention_layer}",
            severity="warning",
            is_resolved=lambda later: all(
                check.max_attention_logit < _RESOLVED_FRACTION * limit
                for check in later.checks[-_SUSTAINED_CHECK_COUNT:]
            ),
        )
