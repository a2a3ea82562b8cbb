"""The state that a checkpoint holds for one monitor. It never holds text or token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from geomcallback.history.migrations import STATE_MIGRATIONS, VERSION, migrate
from geomcallback.history.run_history import RunHistory
from geomcallback.history.schema import JsonObject

_SOURCE = "the checkpoint's geomcallback state"


@dataclass(frozen=True, kw_only=True)
class SavedState:
    """`docs/formats.md` describes each field."""

    lines: list[str]
    directory: str
    checkpoints: dict[str, int] = field(default_factory=dict)
    earlier_curves: list[list[str]] = field(default_factory=list)
    step: int | None = None
    tokens_seen: int | None = None
    signals: JsonObject | None = None
    health_row_length: int | None = None
    version_1_documents: list[JsonObject] = field(default_factory=list)  # read, and never written

    @classmethod
    def from_dict(cls, state: Mapping[str, object]) -> "SavedState":
        """Read a state of any version. Raises ValueError for a newer one."""
        stored = migrate(state, STATE_MIGRATIONS, _SOURCE)
        return cls(
            lines=stored["lines"],
            directory=stored["directory"],
            checkpoints=stored["checkpoints"],
            earlier_curves=stored["earlier_curves"],
            step=stored["step"],
            tokens_seen=stored["tokens_seen"],
            signals=stored["signals"],
            health_row_length=stored["health_row_length"],
            version_1_documents=stored.get("documents", []),
        )

    def to_dict(self) -> JsonObject:
        """Return strings, numbers, lists and dicts only. The containers are shared, not copied."""
        return {
            "version": VERSION,
            "lines": self.lines,
            "directory": self.directory,
            "checkpoints": self.checkpoints,
            "earlier_curves": self.earlier_curves,
            "step": self.step,
            "tokens_seen": self.tokens_seen,
            "signals": self.signals,
            "health_row_length": self.health_row_length,
        }

    def parse_history(self, log_text: bool = True) -> RunHistory:
        """Return the current curve."""
        return RunHistory.from_lines(self.lines, _SOURCE, log_text)

    def redact(self, log_text: bool) -> "SavedState":
        """Return this state with its lines in the current version and, unless `log_text`, without users' text."""
        curves = [RunHistory.from_lines(lines, _SOURCE, log_text).lines for lines in (self.lines, *self.earlier_curves)]
        return replace(self, lines=curves[0], earlier_curves=curves[1:])
