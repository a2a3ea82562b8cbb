"""NaN or infinity."""

import math
from dataclasses import dataclass
from typing import ClassVar

from geomcallback.detection.evidence import Anomaly, Evidence


@dataclass(frozen=True)
class NonFiniteRule:
    """The model's outputs, or the loss or gradient norm of a step that no loss scaler skips, are not finite."""

    kind: ClassVar = "non_finite"
    action: ClassVar = (
        "Roll back to the last healthy checkpoint. Then lower the learning rate or clip gradients, "
        "and check that step's batch."
    )
    causes: ClassVar[tuple[str, ...]] = ()
    threshold: float = math.inf  # unused

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        check, onset_step, healthy_step = evidence.health, evidence.step, evidence.last_finite_step
        if check and check.trigger == "non_finite" and check.trigger_step is not None:
            is_loss_finite = math.isfinite(check.trigger_loss)
            description = f"the {'gradient norm' if is_loss_finite else 'training loss'} is NaN or infinite"
            # A step's loss belongs to the weights of the step before.
            onset_step = check.trigger_step
            healthy_step = max(onset_step - (1 if is_loss_finite else 2), min(healthy_step or 0, onset_step - 1))
        elif not evidence.is_finite:
            description = "the model's outputs hold NaN or infinity"
        else:
            return None
        step = evidence.step
        return Anomaly(
            onset_step=onset_step,
            last_healthy_step=healthy_step,
            description=description,
            severity="critical",
            is_resolved=lambda later: later.step > step and not (later.health and later.health.trigger == self.kind),
        )
