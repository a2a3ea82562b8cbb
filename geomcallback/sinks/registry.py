"""Every sink. `docs/development.md` shows how to add one."""

from collections.abc import Iterable
from functools import partial
from pkgutil import resolve_name

from geomcallback.sinks.base import Sink, SinkContext, SinkFactory

# "MODULE:FACTORY" by name. Each module is imported when a run starts, and a tracker's only if the run uses it.
SINKS = {
    "tensorboard": "geomcallback.sinks.tensorboard:TensorBoardSink",
    "trainer": "geomcallback.sinks.trainer_loggers:TrainerLoggersSink",
    "wandb": "geomcallback.sinks.trackers.wandb:WandbSink",
    "mlflow": "geomcallback.sinks.trackers.mlflow:MlflowSink",
    "trackio": "geomcallback.sinks.trackers.trackio:TrackioSink",
}
_TRACKER_NAMES = ("wandb", "mlflow", "trackio")  # also the names of their distributions


def validate_tracker_names(names: Iterable[str]) -> None:
    """Raise ValueError for a name that is no sink, and ImportError for a sink whose library is missing."""
    for name in names:
        if name not in SINKS:
            raise ValueError(f"report_to must name some of {sorted(SINKS.keys() - {'trainer'})}, got {name!r}")
        try:
            resolve_name(SINKS[name])
        except ImportError as error:
            raise ImportError(f"report_to={name!r} needs its library ({error}). Run: pip install {name}") from error


def load_sink_factory(name: str) -> SinkFactory:
    """Return the factory of the sink `name`."""
    return partial(_open_tracker_sink, name) if name in _TRACKER_NAMES else resolve_name(SINKS[name])


def _open_tracker_sink(name: str, context: SinkContext) -> Sink | None:
    is_used = name in context.report_to or name in context.trainer.trackers
    return resolve_name(SINKS[name])(context) if is_used else None
