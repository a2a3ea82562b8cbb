"""Writes one curve to its history file and to every sink, each guarded alone."""

import logging
from dataclasses import replace

from geomcallback.errors import ErrorGuard
from geomcallback.history.store import HistoryWriter
from geomcallback.sinks.base import Sink, SinkContext, Update
from geomcallback.sinks.registry import SINKS, load_sink_factory

logger = logging.getLogger("geomcallback")


class RunOutput:
    """Claims a log directory and opens the sinks. It exists on rank 0 only, and none of its methods raises.

    Args:
        context: Its `directory` is the first choice of log directory.
        previous_directory: Where the run wrote before a resume.
    """

    def __init__(self, context: SinkContext, previous_directory: str | None) -> None:
        self._requested_context = context
        self._guard = ErrorGuard()
        self._sinks: dict[str, Sink | None] = {}
        self._contested_directories: list[str] = []
        self._history_writer = HistoryWriter(context.directory, context.run_history, previous_directory)
        self._context = self._build_context(self._history_writer.is_resumed, self._get_last_step())

    @property
    def directory(self) -> str:
        """The log directory."""
        return self._history_writer.directory

    def write(self, update: Update) -> None:
        """Store the history's new lines, and pass `update` to every sink."""
        with self._guard.suppress("write the history"):
            if self._history_writer.has_other_writer():
                self._move_to_free_directory(update.step - 1)
            self._history_writer.write()
        for name in SINKS if update.probe or update.health else ():
            with self._guard.suppress(f"log to {name}"):
                if name not in self._sinks:  # a sink that failed to open is tried again
                    self._sinks[name] = load_sink_factory(name)(self._context)
                if sink := self._sinks[name]:
                    sink.write(update)

    def close(self) -> None:
        """Finish pending writes."""
        with self._guard.suppress("write the history"):
            if not self._history_writer.has_other_writer():
                self._history_writer.write()
        for name, sink in self._sinks.items():
            with self._guard.suppress(f"close {name}"):
                if sink:
                    sink.close()

    def _get_last_step(self) -> int:
        return max((entry.step for entry in self._requested_context.run_history.entries), default=-1)

    def _build_context(self, is_resumed: bool, last_step: int) -> SinkContext:
        context = self._requested_context
        if self.directory != context.directory:
            context = replace(context, trainer=replace(context.trainer, event_writer=None))
        return replace(context, directory=self.directory, resumed_step=last_step if is_resumed else None)

    def _move_to_free_directory(self, last_step: int) -> None:
        self._contested_directories.append(self.directory)
        context = self._requested_context
        self._history_writer = HistoryWriter(context.directory, context.run_history, None, self._contested_directories)
        logger.warning("another job writes to %s, so this one moves to %s", self._context.directory, self.directory)
        self._context = self._build_context(True, last_step)
        if sink := self._sinks.pop("tensorboard", None):
            sink.close()
