"""States what a run's records mean, and what to do."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from geomcallback.history.records import Alert, Stage
from geomcallback.history.run_history import RunHistory
from geomcallback.reporting.episodes import Episode

type VerdictStatus = Literal["critical", "warning", "not measured", "recovered", "no alert"]

STATUS_ORDER: tuple[VerdictStatus, ...] = ("critical", "warning", "not measured", "recovered", "no alert")
STAGE_MEANINGS = {
    Stage.LOCAL: "the dimension falls, as the model learns frequencies",
    Stage.LONG_RANGE: "the dimension rises, as the model begins to use context",
    Stage.COMPRESSION: "the dimension falls slowly, as the model generalizes",
    Stage.CAPACITY_BOUNDARY: "the dimension rises late, as capacity runs out",
    Stage.UNDETERMINED: "the dimension has not moved beyond its noise",
}
_NOTE_LABELS = {
    "in force": "Also in force",
    "possibly in force": "Other alerts",
    "ended": "Ended",
    "rolled back": "Rolled back",
}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the report says first about a run.

    Attributes:
        status: The state of the run at its last record.
        summary: The stage, and what is wrong since when.
        action: What to do.
        rollback_target: The checkpoint to go back to, or why there is none. Empty if no alert is in force.
        notes: Other alerts, and measurements that are missing.
    """

    status: VerdictStatus
    summary: str
    action: str
    rollback_target: str = ""
    notes: tuple[str, ...] = ()


def build_verdict(run_history: RunHistory, episodes: Sequence[Episode]) -> Verdict:
    """Return the verdict on a run that has at least one record. `episodes` are those of `list_episodes`."""
    open_episodes = [episode for episode in episodes if episode.is_open]
    main = min(open_episodes, key=lambda episode: episode.alert.severity != "critical", default=None)
    notes = _summarize_episodes([episode for episode in episodes if episode is not main])
    gap = _describe_missing_probes(run_history)
    if main:
        alert = main.alert
        if all(episode.status != "in force" for episode in open_episodes):
            subject = "which of these alerts have" if len(open_episodes) > 1 else "whether this alert has"
            notes.append(f"The history does not record {subject} ended.")
        return Verdict(
            status=alert.severity,
            summary=f"{main.name.capitalize()} since step {alert.since:,}, {_describe_fault_stage(run_history, alert)}."
            f" {_extract_finding(alert)}",
            action=alert.action,
            rollback_target=_describe_rollback_target(alert),
            notes=tuple(filter(None, (*notes, gap))),
        )
    if gap:
        action = "Fix that cause. Until then, the run's stage is unknown and some faults raise no alert."
        return Verdict(status="not measured", summary=gap, action=action, notes=tuple(notes))
    last = run_history.history[-1]
    stage = "no stage yet" if last.stage == Stage.UNDETERMINED else f"in the {format_stage(last.stage)} stage"
    if last.problem:
        notes.append(f"The last probe has no dimension: {last.problem}.")
    return Verdict(
        status="recovered" if any(episode.status == "ended" for episode in episodes) else "no alert",
        summary=f"At step {last.step:,}, {stage}: {STAGE_MEANINGS[last.stage]}. No alert is in force.",
        action="None needed.",
        notes=tuple(notes),
    )


def _describe_rollback_target(alert: Alert) -> str:
    """Return the checkpoint that `alert` names, or why it names none."""
    if alert.last_healthy_step is None:
        return "None, as no step was healthy."
    if alert.checkpoint is None:
        return f"None is known; use one from step {alert.last_healthy_step:,} or earlier."
    return f"{alert.checkpoint} (the last healthy step was {alert.last_healthy_step:,})"


def format_stage(stage: Stage) -> str:
    """Return the name of `stage` in words."""
    return stage.replace("_", "-")


def _extract_finding(alert: Alert) -> str:
    """Return the first sentence of the message, without the onset. The page's table of alerts has all of it."""
    sentence = re.split(r"(?<=\.) (?=[A-Z])", alert.message.removeprefix(f"Since step {alert.since}, "))[0]
    return sentence[:1].upper() + sentence[1:]


def _describe_fault_stage(run_history: RunHistory, alert: Alert) -> str:
    """A sudden fault resets the stage to undetermined, so name the stage that it interrupted."""
    probes = run_history.history
    if probes and probes[-1].stage != Stage.UNDETERMINED:
        return f"now in the {format_stage(probes[-1].stage)} stage"
    stages = [probe.stage for probe in probes if probe.step < alert.step and probe.stage != Stage.UNDETERMINED]
    return f"which interrupted the {format_stage(stages[-1])} stage" if stages else "before any stage was reached"


def _describe_missing_probes(run_history: RunHistory) -> str:
    """Return why the run's latest state is unknown, or an empty string if it is known."""
    last = run_history.history[-1] if run_history.history else None
    if failures := [failure for failure in run_history.failures if not last or failure.step > last.step]:
        return f"Every probe since step {failures[0].step:,} failed: {failures[-1].message}"
    if not last:
        return "The history holds no probe."
    if not math.isfinite(last.perplexity):
        has_alert = last.alert_level or any(alert.kind == "non_finite" for alert in run_history.alerts[-1:])
        return "" if has_alert else f"The probe at step {last.step:,} measured nothing: {last.problem}."
    return ""


def _summarize_episodes(episodes: Sequence[Episode]) -> list[str]:
    notes = []
    for status, label in _NOTE_LABELS.items():
        group = [episode for episode in episodes if episode.status == status]
        counts = Counter(episode.name for episode in group)
        onsets = {episode.name: episode.alert.since for episode in group}
        parts = [
            f"{name}{f' {count} times, last' if count > 1 else ''} from step {onsets[name]:,}"
            for name, count in counts.items()
        ]
        if parts:
            notes.append(f"{label}: {'; '.join(parts)}.")
    return notes
