"""The sink for a trainer's own loggers."""

from geomcallback.errors import ErrorGuard
from geomcallback.sinks.base import SinkContext, Update


class TrainerLoggersSink:
    """Passes the scalars to each logger. One that raises does not affect the others."""

    def __init__(self, context: SinkContext) -> None:
        self._trainer = context.trainer
        self._guard = ErrorGuard()

    def write(self, update: Update) -> None:
        """Log `update`."""
        scalars = {self._trainer.get_key(tag): value for tag, value in update.scalars.items()}
        for name, log in self._trainer.loggers.items():
            with self._guard.suppress(f"log to {name}"):
                log(update.step, dict(scalars))

    def close(self) -> None:
        """Do nothing: the trainer closes its loggers."""
