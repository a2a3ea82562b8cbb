"""Generated text loops again."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from geomcallback.detection.evidence import Anomaly, Evidence


@dataclass(frozen=True)
class DegenerationRule:
    """`threshold` is the fraction of continuations that loop in two probes, after three with half of it or less."""

    kind: ClassVar = "degeneration"
    action: ClassVar = "Check the recent training data for repeated text, and roll back to the last healthy checkpoint."
    causes: ClassVar[tuple[str, ...]] = ("collapse", "loss_spike", "overfitting")
    threshold: float = 0.5

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        if not evidence.probe:
            return None
        fractions = _get_looping_fractions(evidence)
        is_low = fractions <= self.threshold / 2
        if len(fractions) < 5 or not (fractions[-2:] >= self.threshold).all():
            return None
        if not (is_low[:-2] & is_low[1:-1] & is_low[2:]).any():
            return None
        index = int(np.flatnonzero(is_low)[-1])
        return Anomaly(
            onset_step=evidence.curve.probes[index + 1].step,
            last_healthy_step=evidence.curve.probes[index].step,
            description=f"{fractions[-1]:.0%} of the generated continuations loop, after the model had stopped looping",
            severity="critical",
            is_resolved=lambda later: bool((_get_looping_fractions(later)[-3:] <= self.threshold / 2).all()),
        )


def _get_looping_fractions(evidence: Evidence) -> np.ndarray:
    return evidence.curve.get_series("geom_generation", "looping_share")
