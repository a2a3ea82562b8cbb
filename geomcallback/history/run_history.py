"""The records of one curve. The same lines form the history file and the state in a checkpoint."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from geomcallback.history.migrations import LINE_MIGRATIONS, VERSION, migrate
from geomcallback.history.records import Alert, Entry, Failure, Header, HealthRecord, ProbeRecord
from geomcallback.history.schema import CODECS, LINE_TYPES

if TYPE_CHECKING:
    import pandas

logger = logging.getLogger("geomcallback")


@dataclass
class RunHistory:
    """One curve, as `read_history` returns it.

    Attributes:
        header: The curve's `protocol` and `vocabulary` size.
        history: One record for each probe.
        health_checks: One record for each health check.
        alerts: The alerts, in the order in which they fired.
        failures: The probes that could not be run.
        abandoned: One `RunHistory` for each attempt that a resume superseded, with its records after the checkpoint.
    """

    header: Header
    history: list[ProbeRecord] = field(default_factory=list)
    health_checks: list[HealthRecord] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    abandoned: list["RunHistory"] = field(default_factory=list)
    log_text: bool = field(default=True, repr=False, compare=False)  # False keeps users' text out of `lines`
    lines: list[str] = field(default_factory=list, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.lines = self.lines or [self._encode(self.header)]

    @classmethod
    def from_lines(cls, lines: Iterable[str], source: str, log_text: bool = True) -> "RunHistory":
        """Parse stored lines of any version. A truncated line is skipped. Raises ValueError, naming `source`."""
        run_history = None
        branches: dict[int, list[Entry]] = {}
        for number, line in enumerate(lines, 1):
            try:
                stored = json.loads(line)
                if stored["type"] not in CODECS and stored["version"] <= VERSION:
                    raise KeyError(stored["type"])
                is_current = stored["version"] == VERSION
                stored = migrate(stored, LINE_MIGRATIONS, source)
                entry = CODECS[stored["type"]].decode(stored)
            except json.JSONDecodeError:
                if line.strip():
                    logger.warning("%s: skipped line %d, which is truncated", source, number)
                continue
            except (KeyError, TypeError, RecursionError) as error:
                raise ValueError(f"{source} is not a geomcallback history: line {number} is no record") from error
            if isinstance(entry, Header):
                run_history = run_history or cls(entry, log_text=log_text)
            elif "abandoned" in stored:
                branches.setdefault(stored["abandoned"], []).append(entry)
            elif run_history is not None and is_current and run_history.stores_text:
                run_history._append(entry)
                run_history.lines.append(line.strip())  # encoding it again would double the time
            elif run_history is not None:
                run_history.add(entry)
        if run_history is None:
            raise ValueError(f"{source} is not a geomcallback history: it has no header line")
        for entries in branches.values():
            run_history._add_branch(entries)
        return run_history

    @property
    def stores_text(self) -> bool:
        """Whether records may quote the measured text."""
        return self.log_text or self.header.protocol.source == "builtin"

    @property
    def entries(self) -> list[Entry]:
        """All records of the current branch, in the order of measurement."""
        entries: list[Entry] = [*self.health_checks, *self.history, *self.failures, *self.alerts]
        return sorted(entries, key=lambda entry: entry.step)

    @property
    def last_step(self) -> int | None:
        """The step of the last probe, failed or not."""
        return max((entries[-1].step for entries in (self.history, self.failures) if entries), default=None)

    def add(self, entry: Entry) -> None:
        """Append `entry` to the current branch."""
        self._append(entry)
        self.lines.append(self._encode(entry))

    def redact(self, record: ProbeRecord) -> ProbeRecord:
        """Return `record` without its excerpts and samples, unless this history stores text."""
        return record if self.stores_text else replace(record, recurrences=(), samples=())

    def merge_abandoned(self, other: "RunHistory") -> None:
        """Keep the records of `other`, another attempt at this curve, that this history lacks."""
        identify = RunHistory(self.header, log_text=False)._encode  # one attempt may have stored text
        known = {identify(entry) for branch in (self, *self.abandoned) for entry in branch.entries}
        for branch in (*other.abandoned, other):
            missing = {line: entry for entry in branch.entries if (line := identify(entry)) not in known}
            # An alert that recurs on the new branch has the same line, and still belongs to both.
            if missing:
                first_step = min(entry.step for entry in missing.values())
                alerts = [alert for alert in branch.alerts if alert.step >= first_step]
                self._add_branch([*(entry for entry in missing.values() if entry not in alerts), *alerts])
                known.update(missing)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return the probes as a pandas table: one row a probe, with `step`, `stage` and a column for each tag.

        The main values also stand under their short names: `corr_dim`, `corr_dim_stderr` and `perplexity`.

        Raises:
            ImportError: pandas is not installed.
        """
        import pandas

        names = ("step", "corr_dim", "corr_dim_stderr", "perplexity", "stage")
        rows = [{name: getattr(record, name) for name in names} | record.scalars for record in self.history]
        return pandas.DataFrame(rows, columns=None if rows else names).astype({"stage": str})

    def _add_branch(self, entries: Iterable[Entry]) -> None:
        branch = RunHistory(self.header)
        self.abandoned.append(branch)
        for entry in entries:
            branch._append(entry)
            self.lines.append(self._encode(entry, abandoned=len(self.abandoned)))

    def _append(self, entry: Entry) -> None:
        match entry:
            case ProbeRecord():
                self.history.append(entry)
            case HealthRecord():
                self.health_checks.append(entry)
            case Alert():
                self.alerts.append(entry)
            case Failure():
                self.failures.append(entry)

    def _encode(self, entry: Entry | Header, **extra_keys: int) -> str:
        if isinstance(entry, ProbeRecord):
            entry = self.redact(entry)
        line_type = LINE_TYPES[type(entry)]
        stored = {"version": VERSION, "type": line_type, **extra_keys, **CODECS[line_type].encode(entry)}
        return json.dumps(stored, allow_nan=False)
