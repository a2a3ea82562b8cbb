"""Groups a run's alerts into episodes, one for each fault, and finds out which have ended."""

from dataclasses import dataclass, replace
from itertools import dropwhile
from typing import Literal

from geomcallback.history.records import Alert, HealthRecord, ProbeRecord
from geomcallback.history.run_history import RunHistory

type EpisodeStatus = Literal["in force", "ended", "rolled back", "possibly in force"]

_LEVELS = {"warning": 1, "critical": 2}


@dataclass(frozen=True, kw_only=True)
class Episode:
    """One fault.

    Attributes:
        alerts: Its alert, and then its escalation if it had one.
        status: "possibly in force" if another alert would hide its end, or the history has no alert levels.
        end_step: The step by which it had ended, and otherwise the last step of its branch.
    """

    alerts: tuple[Alert, ...]
    status: EpisodeStatus
    end_step: int

    @property
    def alert(self) -> Alert:
        """The latest alert."""
        return self.alerts[-1]

    @property
    def name(self) -> str:
        """The kind, in words."""
        return "non-finite outputs" if self.alert.kind == "non_finite" else self.alert.kind.replace("_", " ")

    @property
    def is_open(self) -> bool:
        """Whether the fault may still affect the run's latest weights."""
        return self.status in ("in force", "possibly in force")


def list_episodes(run_history: RunHistory) -> list[Episode]:
    """Return the episodes of the current branch and of all abandoned ones, in the order of their onsets."""
    episodes = _list_branch_episodes(run_history)
    for branch in run_history.abandoned:
        episodes += [replace(episode, status="rolled back") for episode in _list_branch_episodes(branch)]
    return sorted(episodes, key=lambda episode: episode.alert.since)


def _list_branch_episodes(branch: RunHistory) -> list[Episode]:
    groups: dict[tuple[str, int], list[Alert]] = {}
    for alert in branch.alerts:
        groups.setdefault((alert.kind, alert.since), []).append(alert)
    entries = branch.entries
    records = list(dropwhile(_lacks_alert_level, (e for e in entries if isinstance(e, ProbeRecord | HealthRecord))))

    def find_end_step(alert: Alert) -> int | None:
        later_records = (record for record in records if record.step > alert.step)
        return next((record.step for record in later_records if record.alert_level < _LEVELS[alert.severity]), None)

    end_steps = {key: find_end_step(alerts[-1]) for key, alerts in groups.items()}
    open_levels = [_LEVELS[groups[key][-1].severity] for key, end_step in end_steps.items() if end_step is None]
    episodes = []
    for key, alerts in groups.items():
        # A record holds only the highest level in force, which proves nothing if another open alert could explain it.
        explains_level = bool(records) and sum(level >= _LEVELS[alerts[-1].severity] for level in open_levels) == 1
        status: EpisodeStatus = "possibly in force"
        if end_steps[key] is not None:
            status = "ended"
        elif explains_level or alerts[-1].step == entries[-1].step:
            status = "in force"
        episodes.append(Episode(alerts=tuple(alerts), status=status, end_step=end_steps[key] or entries[-1].step))
    return episodes


def _lacks_alert_level(record: ProbeRecord | HealthRecord) -> bool:
    """Format 1 had no alert levels, which therefore read as 0, no health checks and no document losses."""
    return isinstance(record, ProbeRecord) and not (record.alert_level or record.document_losses)
