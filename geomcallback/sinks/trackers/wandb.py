"""The Weights & Biases sink."""

import atexit
import threading
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast
from weakref import WeakValueDictionary

import wandb
from PIL import Image
from wandb import Run

from geomcallback.history.records import Alert
from geomcallback.sinks.background import BackgroundWorker
from geomcallback.sinks.base import SinkContext
from geomcallback.sinks.trackers import compat
from geomcallback.sinks.trackers.base import TrackerSink

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger

_ALERT_LEVELS = {"warning": "WARN", "critical": "ERROR"}
_POLL_INTERVAL_SECONDS = 0.5
_OPEN_ROW_LOCK = threading.Lock()  # the sinks of several instances share a run's open row


class _RowQueue:
    """Adds rows to a user's run, without getting ahead of the user's own row indices.

    A run has one open row. Committing it increments the row index, and W&B then drops a user's `log(step=n)` with
    a lower `n`. So each of our rows waits to join one that the user commits. We commit a row ourselves only when
    the run finishes, or under a trainer, whose commits make the index a row count, while that is below the step.

    Args:
        run: The user's run.
        trainer_step_key: The key under which a trainer logs its step. Empty without a trainer.
    """

    def __init__(self, run: Run, trainer_step_key: str) -> None:
        self._run, self._trainer_step_key = run, trainer_step_key
        self._rows: deque[tuple[int, dict[str, object]]] = deque()
        self._last_step = 0
        self._sent_row: tuple[int, int] | None = None  # an upper bound of its index, and its training step
        self._timer: threading.Timer | None = None

    def append(self, step: int, row: dict[str, object]) -> None:
        """Queue the values of training step `step`."""
        self._rows.append((step, row))
        self._last_step = step

    def send_rows(self, worker: BackgroundWorker, is_finishing: bool = False) -> None:
        """Send the queued rows that the run can take, and schedule another attempt on `worker` for the others."""
        with _OPEN_ROW_LOCK:
            if self._timer:
                self._timer.cancel()
            while self._release_open_row(is_finishing) and self._rows:
                step, row = self._rows.popleft()
                self._run.log(row, commit=False)
                self._sent_row = (self._run.step, step)  # read afterwards, since the user may commit at any time
            if self._rows:
                self._timer = threading.Timer(_POLL_INTERVAL_SECONDS, worker.submit, [partial(self.send_rows, worker)])
                self._timer.daemon = True
                self._timer.start()

    def _release_open_row(self, is_finishing: bool) -> bool:
        """Commit the open row if it holds our values and that is harmless. Return whether it can take new ones."""
        if self._sent_row and self._run.step == (index := self._sent_row[0]):
            # The user's next `step` is at least the last training step, or one less if they count from 0.
            if not (is_finishing or (self._trainer_step_key and index < self._last_step - 1)):
                return False
            values = {self._trainer_step_key: self._sent_row[1]} if self._trainer_step_key else {}
            # With `step`, W&B ignores this commit if the user has opened a later row since we read the index.
            self._run.log(values, step=None if is_finishing else index, commit=True)
        self._sent_row = None
        return True


# By run and step key. A roll-back or a second trainer opens a new sink, whose rows must follow the earlier ones.
_ROW_QUEUES: WeakValueDictionary[tuple[int, str], _RowQueue] = WeakValueDictionary()


class WandbSink(TrackerSink[Run]):
    """Logs with `geom/step` as the x-axis of its charts."""

    name = "wandb"

    def __init__(self, context: SinkContext) -> None:
        source = context.trainer.trackers.get(self.name)
        if hasattr(source, "log_metrics"):  # Lightning's logger
            logger = cast("WandbLogger", source)
            run, self._trainer_prefix = logger.experiment, compat.get_lightning_key_prefix(logger)
            trainer_step_key = "trainer/global_step"
        else:
            run, self._trainer_prefix = wandb.run, "train/" if source else ""
            trainer_step_key = "train/global_step" if source else ""
        super().__init__(context, run, run and run.id)
        self._step_key = self.get_key("geom/step")
        self._defined_keys: set[str] = set()
        if run is not None and not run.disabled:
            self._row_queue = _ROW_QUEUES.setdefault((id(run), self._step_key), _RowQueue(run, trainer_step_key))
            compat.add_wandb_finish_hook(run, self._flush_rows)
            atexit.register(self._flush_rows)  # at exit, W&B ends a run without its hooks

    def get_key(self, tag: str) -> str:
        return self._trainer_prefix + super().get_key(tag)

    def start_run(self, name: str) -> Run:
        self._defined_keys.clear()
        return wandb.init(name=name, reinit="create_new", settings=wandb.Settings(console="off"))

    def finish_run(self, run: Run) -> None:
        run.finish()

    def read_config(self, run: Run) -> Mapping[str, object]:
        return dict(run.config)

    def extend_config(self, run: Run, values: dict[str, object]) -> None:
        run.config.update(values)

    def log_alert(self, run: Run, title: str, alert: Alert) -> None:
        run.alert(title, str(alert), _ALERT_LEVELS[alert.severity])

    def log_values(self, run: Run, step: int, scalars: dict[str, float], pictures: dict[str, Image.Image]) -> None:
        if run.disabled:
            return
        for key in (key for key in scalars if key not in self._defined_keys and "*" not in key):  # "*" is a glob
            run.define_metric(key, step_metric=self._step_key)
            self._defined_keys.add(key)
        images = {key: wandb.Image(picture, caption=f"step {step}") for key, picture in pictures.items()}
        row = {**scalars, **images, self._step_key: step}
        if run is self._user_run:
            self._row_queue.append(step, row)
            self._row_queue.send_rows(self._worker)
        else:
            run.log(row)

    def _flush_rows(self) -> None:
        atexit.unregister(self._flush_rows)
        self._worker.submit(partial(self._row_queue.send_rows, self._worker, is_finishing=True))
        self._worker.join()
