"""What the tracker sinks share: the background thread, the run's life cycle, the keys and the protocol."""

import atexit
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import ClassVar
from weakref import WeakValueDictionary

from PIL import Image

from geomcallback.errors import ErrorGuard
from geomcallback.history.records import Alert, HealthRecord, ProbeRecord
from geomcallback.sinks.background import BackgroundWorker
from geomcallback.sinks.base import SinkContext, Update

_PROTOCOL_FIELDS = ("name", "source", "documents", "tokens", "context", "joined", "digest")
# The open sinks by tracker, run id and key prefix.
_PREFIX_OWNERS: WeakValueDictionary[tuple[str, str, str], object] = WeakValueDictionary()


class TrackerSink[Run](ABC):
    """Logs to the user's run, or else to one that it starts and finishes.

    A subclass's constructor finds the user's run, since a tracker keeps it in thread-local state. The abstract
    methods run on the background thread.

    Args:
        context: What the sink is opened with.
        user_run: The trainer's run or the active one, if there is one.
        user_run_id: Its identifier.
    """

    name: ClassVar[str]

    def __init__(self, context: SinkContext, user_run: Run | None, user_run_id: str | None) -> None:
        self._context, self._user_run = context, user_run
        self._own_run: Run | None = None
        self._has_logged_protocol = False
        self._worker, self._guard = BackgroundWorker(f"log to {self.name}"), ErrorGuard()
        self._claim: tuple[str, str, str] | None = None
        if user_run_id is None:
            atexit.register(self.close)
        elif self.name not in context.trainer.trackers:  # monitors in a plain loop all have the same prefix
            prefixes = (f"{context.trainer.key_prefix}{number if number > 1 else ''}" for number in itertools.count(1))
            prefix = next(prefix for prefix in prefixes if (self.name, user_run_id, prefix) not in _PREFIX_OWNERS)
            self._claim = (self.name, user_run_id, prefix)
            self._context = replace(context, trainer=replace(context.trainer, key_prefix=prefix))

    def write(self, update: Update) -> None:
        """Queue `update`, and return at once."""
        if self._claim:
            _PREFIX_OWNERS[self._claim] = self
        self._worker.submit(partial(self._log_update, update))

    def close(self) -> None:
        """Wait for the pending writes, and finish the run if this sink started it."""
        if self._claim:
            _PREFIX_OWNERS.pop(self._claim, None)
        if self._user_run is None:
            self._worker.submit(self._finish_own_run)
        self._worker.join()

    def get_key(self, tag: str) -> str:
        """Return the key under which the tracker gets `tag`."""
        return self._context.trainer.get_key(tag)

    @abstractmethod
    def start_run(self, name: str) -> Run:
        """Start a run that does not become the user's active one."""

    @abstractmethod
    def finish_run(self, run: Run) -> None:
        """Finish a run that `start_run` returned."""

    @abstractmethod
    def read_config(self, run: Run) -> Mapping[str, object]:
        """Return the run's config."""

    @abstractmethod
    def extend_config(self, run: Run, values: dict[str, object]) -> None:
        """Add `values` to the run's config. A key that exists already has the same value."""

    @abstractmethod
    def log_values(self, run: Run, step: int, scalars: dict[str, float], pictures: dict[str, Image.Image]) -> None:
        """Log one step's values, which are given by key."""

    @abstractmethod
    def log_alert(self, run: Run, title: str, alert: Alert) -> None:
        """Log `alert`. No two alerts of a curve have the same `title`."""

    def _log_update(self, update: Update) -> None:
        run = self._user_run or self._own_run or self._start_own_run(update.step)
        if not self._has_logged_protocol:
            with self._guard.suppress(f"log the protocol to {self.name}"):
                self._log_protocol(run)
        for alert in update.alerts:
            with self._guard.suppress(f"log an alert to {self.name}"):
                self.log_alert(run, f"{self._context.trainer.key_prefix}/{alert.kind} at step {alert.step}", alert)
        pictures = {}
        with self._guard.suppress(f"draw the pictures for {self.name}"):
            # Saving an image changes its attributes, and other sinks save the same one on their threads.
            pictures = {self.get_key(tag): picture.copy() for tag, picture in update.pictures.items()}
        self.log_values(run, update.step, self._apply_keys(update.scalars), pictures)

    def _start_own_run(self, first_step: int) -> Run:
        """Start a run that holds the scalars before `first_step`, which a resume or an outage would leave out."""
        self._own_run = run = self.start_run(self._context.directory)
        self._has_logged_protocol = False
        atexit.register(self.close)  # again, to precede the exit handler that the tracker has just registered
        run_history = self._context.run_history
        earlier: dict[int, dict[str, float]] = {}
        records: list[HealthRecord | ProbeRecord] = [*run_history.health_checks, *run_history.history]
        for record in records:
            if record.step < first_step:
                earlier.setdefault(record.step, {}).update(record.scalars)
        for step in sorted(earlier):
            self.log_values(run, step, self._apply_keys(earlier[step]), {})
        return run

    def _finish_own_run(self) -> None:
        run, self._own_run = self._own_run, None
        atexit.unregister(self.close)
        if run is not None:
            self.finish_run(run)

    def _log_protocol(self, run: Run) -> None:
        """Store the protocol under the first group of keys in which it changes no value."""
        protocol, config = self._context.run_history.header.protocol, self.read_config(run)
        for number in itertools.count(1):
            group = f"{self._context.trainer.key_prefix}_protocol{number if number > 1 else ''}"
            values = {f"{group}/{field}": getattr(protocol, field) for field in _PROTOCOL_FIELDS}
            if all(str(config.get(key, value)) == str(value) for key, value in values.items()):
                self.extend_config(run, values)
                self._has_logged_protocol = True
                return

    def _apply_keys(self, scalars: Mapping[str, float]) -> dict[str, float]:
        return {self.get_key(tag): value for tag, value in scalars.items()}
