"""A later token changes an earlier prediction."""

from dataclasses import dataclass
from typing import ClassVar

from geomcallback.detection.evidence import Anomaly, Evidence


@dataclass(frozen=True)
class CausalityLeakRule:
    """`threshold` is the displacement of earlier predictions, as a fraction of that at the changed positions."""

    kind: ClassVar = "causality_leak"
    action: ClassVar = (
        "Check the attention mask: it must be causal, and use minus infinity and not a finite value. "
        "Then roll back, as the losses since then are too optimistic."
    )
    causes: ClassVar[tuple[str, ...]] = ()
    threshold: float = 1e-3

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows."""
        if not (evidence.health and evidence.health.causality_leak > self.threshold):
            return None
        return Anomaly(
            onset_step=evidence.step,
            last_healthy_step=evidence.checks[-2].step if len(evidence.checks) > 1 else None,
            description=f"later tokens change earlier predictions: the leak is {evidence.health.causality_leak:.3g}",
            severity="critical",
            # One check tests one position, so a leak that is just emerging does not show in every check.
            is_resolved=lambda later: all(check.causality_leak <= self.threshold for check in later.checks[-10:]),
        )
