"""Turns the anomalies that rules report into alerts: one for each cause, until that cause ends."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from geomcallback.detection.evidence import AlertRule, Anomaly, Evidence
from geomcallback.errors import ErrorGuard
from geomcallback.history.records import Alert, Severity

_NEW_FAULT_LOSS_INCREASE = math.log(3)
_NEW_FAULT_PROBE_COUNT = 8  # a sudden fault this many probes after the last alert is another one
_RUNAWAY_LOSS_INCREASE, _RUNAWAY_CHECK_COUNT = 0.3, 5  # nats, over this many scheduled checks


@dataclass
class _Episode:
    """One cause, from its alert to its end."""

    rule: AlertRule
    anomaly: Anomaly
    severity: Severity
    reported_step: int
    reported_loss: float
    end_step: float = math.inf


class AlertEngine:
    """Runs `rules` in order, the most specific first. A rule that raises is logged and skipped."""

    def __init__(self, rules: Sequence[AlertRule]) -> None:
        self._rules = rules
        self._episodes: list[_Episode] = []
        self._guard = ErrorGuard()

    @property
    def active_kinds(self) -> dict[str, Severity]:
        """The severity of each kind of alert that is in force."""
        return {episode.rule.kind: episode.severity for episode in self._list_active_episodes()}

    @property
    def level(self) -> int:
        """0 if no alert is in force, 1 for a warning, 2 for a critical alert."""
        return max((1 + (episode.severity == "critical") for episode in self._list_active_episodes()), default=0)

    def is_healthy(self, step: int) -> bool:
        """Return whether `step` lies outside every fault so far."""
        return not any(_get_last_healthy_step(episode) < step < episode.end_step for episode in self._episodes)

    def update(self, evidence: Evidence) -> list[Alert]:
        """Return the alerts that the new record opens or escalates."""
        alerts = []
        for episode in self._list_active_episodes() if evidence.is_finite else ():
            with self._guard.suppress(f"update the {episode.rule.kind} alert"):
                if episode.anomaly.is_resolved(evidence):
                    episode.end_step = evidence.step
                elif episode.severity == "warning" and (description := episode.anomaly.get_escalation(evidence)):
                    alerts.append(self._escalate(episode, description, evidence))
        for rule in self._rules:
            with self._guard.suppress(f"run the {rule.kind} rule"):
                anomaly = rule.detect(evidence) if evidence.is_finite or rule.kind == "non_finite" else None
                if anomaly and (alert := self._report(rule, anomaly, evidence)):
                    alerts.append(alert)
        return alerts

    def _list_active_episodes(self) -> list[_Episode]:
        return [episode for episode in self._episodes if episode.end_step == math.inf]

    def _report(self, rule: AlertRule, anomaly: Anomaly, evidence: Evidence) -> Alert | None:
        active = {episode.rule.kind: episode for episode in self._list_active_episodes()}
        cause = next((active[kind] for kind in (rule.kind, *rule.causes) if kind in active), None)
        if cause and cause.severity == "warning" and _is_escalation(rule, anomaly, cause):
            cause.reported_loss = anomaly.loss
            return self._escalate(cause, anomaly.description, evidence)
        if cause and not _is_new_fault(rule, anomaly, cause, evidence):
            return None
        if not cause and any(self._is_same_fault(rule, anomaly, episode) for episode in self._episodes):
            return None
        episode = _Episode(rule, anomaly, anomaly.severity, evidence.step, anomaly.loss)
        self._episodes.append(episode)
        return self._build_alert(episode, anomaly.description, evidence)

    @staticmethod
    def _is_same_fault(rule: AlertRule, anomaly: Anomaly, episode: _Episode) -> bool:
        """Probes are sparser than health checks, so one can show a fault whose alert has just ended."""
        return (
            episode.rule.kind in rule.causes and math.isfinite(anomaly.loss) and anomaly.onset_step < episode.end_step
        )

    def _escalate(self, episode: _Episode, description: str, evidence: Evidence) -> Alert:
        episode.severity, episode.reported_step = "critical", evidence.step
        return self._build_alert(
            episode, f"{episode.anomaly.description}. By step {evidence.step}, {description}", evidence
        )

    def _build_alert(self, episode: _Episode, description: str, evidence: Evidence) -> Alert:
        healthy_step = episode.anomaly.last_healthy_step
        for other in sorted(self._episodes, key=_get_last_healthy_step, reverse=True):
            if healthy_step is not None and _get_last_healthy_step(other) < healthy_step < other.end_step:
                healthy_step = other.anomaly.last_healthy_step
        return Alert(
            kind=episode.rule.kind,
            step=evidence.step,
            since=episode.anomaly.onset_step,
            message=f"Since step {episode.anomaly.onset_step}, {description}.",
            last_healthy_step=healthy_step,
            severity=episode.severity,
            action=episode.rule.action,
        )


def _get_last_healthy_step(episode: _Episode) -> int:
    return -1 if episode.anomaly.last_healthy_step is None else episode.anomaly.last_healthy_step


def _is_escalation(rule: AlertRule, anomaly: Anomaly, cause: _Episode) -> bool:
    """Whether `anomaly` is critical itself, or is the sudden harm that `cause` warned of."""
    is_later_harm = rule is not cause.rule and not math.isnan(anomaly.loss) and anomaly.onset_step > cause.reported_step
    return anomaly.severity == "critical" or is_later_harm


def _is_new_fault(rule: AlertRule, anomaly: Anomaly, cause: _Episode, evidence: Evidence) -> bool:
    """Whether a sudden fault began after the alert of `cause`, so that this alert must not hide it."""
    if math.isnan(anomaly.loss) or anomaly.last_healthy_step is None or anomaly.last_healthy_step < cause.reported_step:
        return False
    if not math.isnan(cause.anomaly.loss) and _is_runaway(
        evidence, cause.anomaly.onset_step, anomaly.last_healthy_step
    ):
        return False
    if rule is cause.rule and anomaly.loss < cause.reported_loss + _RUNAWAY_LOSS_INCREASE:
        return False  # a collapsed dimension is unstable, and falls repeatedly
    later_probe_count = sum(probe.step > cause.reported_step for probe in evidence.curve.probes)
    return anomaly.loss > cause.reported_loss + _NEW_FAULT_LOSS_INCREASE or later_probe_count >= _NEW_FAULT_PROBE_COUNT


def _is_runaway(evidence: Evidence, start_step: int, end_step: int) -> bool:
    """Whether the held-out loss was still rising at `end_step`, so that a further jump has the same cause."""
    checks = [check for check in evidence.scheduled_checks if start_step <= check.step <= end_step]
    losses = [check.held_out_loss for check in checks[-_RUNAWAY_CHECK_COUNT:]]
    return bool(losses) and losses[-1] > losses[0] + _RUNAWAY_LOSS_INCREASE
