"""The training loss or the gradient norm jumps, and the model is really harmed."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from geomcallback.detection.evidence import Anomaly, Evidence
from geomcallback.detection.harm import DEFAULT_MIN_HARM, SuddenHarm, find_sudden_harm

_MIN_HEALING_STEP_COUNT = 40
# After this many scheduled checks, a remaining increase of this fraction of `threshold` means no healing.
_HEALING_LIMITS = ((2, 1.0), (10, 0.5))
_CAUSES = {"spike": "the training loss or the gradient norm spiked", "fall": "the training loss fell abruptly"}


@dataclass(frozen=True)
class LossSpikeRule:
    """`threshold` is the increase of the held-out loss, in nats, in the check that a step signal triggered."""

    kind: ClassVar = "loss_spike"
    action: ClassVar = (
        "If the loss does not recover, roll back to the last healthy checkpoint. Then lower the learning rate "
        "or skip the batches of that step."
    )
    causes: ClassVar[tuple[str, ...]] = (
        "collapse",
        "causality_leak",
        "overfitting",
        "attention_logit_growth",
        "logit_drift",
    )
    threshold: float = DEFAULT_MIN_HARM

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        if harm := find_sudden_harm(evidence, self.threshold):
            cause = _CAUSES.get(str(harm.now.trigger), "the training loss or the gradient norm overflowed")
            return harm.build_anomaly(cause, partial(self._describe_lasting_harm, harm))
        return None

    def _describe_lasting_harm(self, harm: SuddenHarm, evidence: Evidence) -> str | None:
        if not evidence.health or evidence.step < harm.now.step + _MIN_HEALING_STEP_COUNT:
            return None
        loss = evidence.health.held_out_loss
        check_count = sum(check.step > harm.now.step for check in evidence.scheduled_checks)
        for min_count, fraction in _HEALING_LIMITS:
            if check_count >= min_count and loss > harm.baseline_loss + fraction * self.threshold:
                return f"it has not healed: the held-out loss is {loss:.3f}"
        return None
