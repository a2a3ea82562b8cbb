"""The interface of a sink."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from PIL import Image

from geomcallback.geometry.recurrences import StateMap
from geomcallback.history.records import Alert, HealthRecord, ProbeRecord
from geomcallback.history.run_history import RunHistory
from geomcallback.reporting.plots import DocumentPairs, draw_integral_plot, recurrence_plot

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


@dataclass(frozen=True, kw_only=True)
class Update:
    """What was measured at one step. It holds text only if the run may log text."""

    step: int
    probe: ProbeRecord | None = None
    health: HealthRecord | None = None
    alerts: tuple[Alert, ...] = ()
    pairs: DocumentPairs | None = None  # of the first document, in a few probes of a run
    state_map: StateMap | None = None  # in the same probes

    @property
    def scalars(self) -> dict[str, float]:
        """Every number, by tag."""
        return (self.health.scalars if self.health else {}) | (self.probe.scalars if self.probe else {})

    @cached_property
    def pictures(self) -> dict[str, Image.Image]:
        """Every picture, by tag. Drawing takes milliseconds, so read this off the training thread."""
        pictures = {}
        if self.probe and self.probe.integral:
            slope = next(value for value in self.probe.document_dimensions if value == value)
            title = f"Step {self.step}, first document: slope {slope:.2f}"
            pictures["geom/correlation_integral"] = draw_integral_plot(self.probe.integral, title)
        if self.pairs:
            pictures["geom_recurrences/plot"] = recurrence_plot(self.pairs)
        return pictures


@dataclass(frozen=True, kw_only=True)
class TrainerLogging:
    """The logging that a trainer already has.

    Attributes:
        event_writer: Its TensorBoard writer for the log directory.
        trackers: Its callback or logger for each tracker that has a sink here, by the name in `report_to`.
        loggers: A function of the step and the scalars for each of its other loggers, by name.
        key_prefix: Replaces "geom" in tags, for backends with no directories to separate instances and curves.
    """

    event_writer: "SummaryWriter | None" = None
    trackers: Mapping[str, object] = field(default_factory=dict)
    loggers: Mapping[str, Callable[[int, dict[str, float]], object]] = field(default_factory=dict)
    key_prefix: str = "geom"

    def get_key(self, tag: str) -> str:
        """Return the key under which trackers and loggers get `tag`."""
        return self.key_prefix + tag.removeprefix("geom")


@dataclass(frozen=True, kw_only=True)
class SinkContext:
    """What a sink is opened with.

    Attributes:
        directory: The curve's log directory.
        run_history: The curve so far.
        report_to: The tracker names that the user asked for.
        trainer: The trainer's own logging.
        resumed_step: If `directory` already holds this curve, the last step whose records remain valid.
    """

    directory: str
    run_history: RunHistory
    report_to: tuple[str, ...] = ()
    trainer: TrainerLogging = field(default_factory=TrainerLogging)
    resumed_step: int | None = None


class Sink(Protocol):
    """A destination for results. It runs on rank 0's training thread, so slow work needs a `BackgroundWorker`."""

    def write(self, update: Update) -> None:
        """Log one step's results. An exception is logged, and affects neither training nor other sinks."""

    def close(self) -> None:
        """Finish pending writes. Later calls of `write` must still work."""


type SinkFactory = Callable[[SinkContext], Sink | None]  # None if the sink is not in use
