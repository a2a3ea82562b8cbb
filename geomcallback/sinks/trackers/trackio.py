"""The trackio sink."""

from collections.abc import Mapping
from contextvars import Context

import trackio
from PIL import Image
from trackio import AlertLevel, Run

from geomcallback.history.records import Alert
from geomcallback.sinks.base import SinkContext
from geomcallback.sinks.trackers import compat
from geomcallback.sinks.trackers.base import TrackerSink

_PROJECT = "geomcallback"
_ALERT_LEVELS = {"warning": AlertLevel.WARN, "critical": AlertLevel.ERROR}


class TrackioSink(TrackerSink[Run]):
    """Logs each row at its training step. The step of the user's rows stays as it would be without them."""

    name = "trackio"

    def __init__(self, context: SinkContext) -> None:
        run = trackio.context_vars.current_run.get()
        super().__init__(context, run, run and run.id)
        self._is_trainer_run = self.name in context.trainer.trackers  # only Hugging Face's has a trackio integration
        self._view: compat.TrackioRunView | None = None
        if run is not None:
            compat.add_trackio_finish_hook(run, self._worker.join)

    def get_key(self, tag: str) -> str:
        return ("train/" if self._is_trainer_run else "") + super().get_key(tag)

    def start_run(self, name: str) -> Run:
        self._view = None
        options = {"embed": False, "auto_log_cpu": False, "auto_log_gpu": False, "capture_console": False}
        # A run's name is a directory of its media files. The active run is a context variable.
        return Context().run(trackio.init, _PROJECT, name.strip("./").replace("/", "-"), **options)

    def finish_run(self, run: Run) -> None:
        run.finish()

    def read_config(self, run: Run) -> Mapping[str, object]:
        return run.config

    def extend_config(self, run: Run, values: dict[str, object]) -> None:
        compat.extend_trackio_config(run, values)
        self._view = None  # a new view sends the config with its first row

    def log_alert(self, run: Run, title: str, alert: Alert) -> None:
        run.alert(title, str(alert), _ALERT_LEVELS[alert.severity], alert.step)

    def log_values(self, run: Run, step: int, scalars: dict[str, float], pictures: dict[str, Image.Image]) -> None:
        row = {**scalars, **{key: trackio.Image(picture) for key, picture in pictures.items()}}
        if self._is_trainer_run:
            row["train/global_step"] = step
        self._view = self._view or compat.TrackioRunView(run)
        self._view.log(row, step)
