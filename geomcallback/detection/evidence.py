"""What an alert rule reads, and what it returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import numpy as np

from geomcallback.detection.curve import MAD_TO_SIGMA, Curve
from geomcallback.history.records import HealthRecord, ProbeRecord, Severity


@dataclass(kw_only=True)
class Evidence:
    """The run so far. Exactly one of `probe` and `health` is the record that has just arrived.

    Attributes:
        vocab_size: None if unknown.
        measures_builtin_text: True if the held-out text may be unrelated to the training data.
        curve: The probes with finite outputs.
        checks: The health checks with finite outputs.
        has_compressed: Whether the run has reached the stage of compression.
        settled_step: The step from which the first stage and every sudden fault are over.
        last_finite_step: The step of the previous record with finite outputs.
    """

    vocab_size: int | None
    measures_builtin_text: bool = False
    curve: Curve
    checks: list[HealthRecord] = field(default_factory=list)
    probe: ProbeRecord | None = None
    health: HealthRecord | None = None
    has_compressed: bool = False
    settled_step: float = math.inf
    last_finite_step: int | None = None

    @property
    def step(self) -> int:
        """The step of the new record."""
        record = self.probe or self.health
        assert record is not None
        return record.step

    @property
    def is_finite(self) -> bool:
        """Whether the model's outputs were finite in the new record."""
        return self.health.is_finite if self.health else not self.probe or math.isfinite(self.probe.perplexity)

    @property
    def scheduled_checks(self) -> list[HealthRecord]:
        """The health checks that the plan asked for."""
        return [check for check in self.checks if check.is_scheduled]

    def estimate_loss_noise(self, before_step: int) -> float:
        """Return the check-to-check standard deviation of the held-out loss before `before_step`."""
        losses = [check.held_out_loss for check in self.scheduled_checks if check.step < before_step][-20:]
        if len(losses) < 5:
            return 0.0
        return MAD_TO_SIGMA * float(np.median(np.abs(np.diff(losses, 2)))) / math.sqrt(6)


@dataclass(frozen=True, kw_only=True)
class Anomaly:
    """A fault that a rule sees in the evidence.

    Attributes:
        onset_step: The first step that shows it.
        last_healthy_step: The last step known to precede it.
        description: Completes the sentence "Since step N, ...". It quotes logged values only.
        severity: "warning" or "critical".
        is_resolved: Called with each later record. The alert ends when it returns True.
        get_escalation: Called likewise while the alert is a warning. A description makes it critical.
        loss: For a sudden fault, the held-out loss. A later one with a much higher loss is a new alert.
    """

    onset_step: int
    last_healthy_step: int | None
    description: str
    severity: Severity
    is_resolved: Callable[[Evidence], bool]
    get_escalation: Callable[[Evidence], str | None] = lambda evidence: None
    loss: float = math.nan


class AlertRule(Protocol):
    """A frozen dataclass that detects one kind of fault. It keeps no state: a resume replays the history.

    Attributes:
        kind: The name of its alerts, and its key in the `alerts` option.
        action: What the user should try.
        causes: The kinds that explain this one. While one is in force, an anomaly can only escalate it.
        threshold: The value that the `alerts` option sets.
    """

    kind: ClassVar[str]
    action: ClassVar[str]
    causes: ClassVar[tuple[str, ...]]

    @property
    def threshold(self) -> float: ...

    def detect(self, evidence: Evidence) -> Anomaly | None:
        """Return the fault that the new record shows, also if an earlier record showed it."""


def describe_copying(before: ProbeRecord, now: ProbeRecord) -> str:
    """Return a further sentence for a description, on the repetition accuracy, or "" if it was not measured."""
    if not math.isfinite(before.repetition_accuracy + now.repetition_accuracy):
        return ""
    return (
        f". Repetition accuracy (in-context copying) went from {before.repetition_accuracy:.0%} "
        f"to {now.repetition_accuracy:.0%}"
    )
