"""The exceptions that the package raises, and the guard that keeps a failure from ending training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("geomcallback")


class NoFitError(ValueError):
    """No dimension can be fitted to these states."""


class NonFiniteError(NoFitError):
    """The values hold NaN or infinity."""


class UnsupportedModelError(ValueError):
    """The model, or its layout across devices, cannot be measured."""


class TextError(ValueError):
    """The texts cannot be read, or cannot be converted to documents."""


class RankLostError(RuntimeError):
    """A rank failed inside a sharded forward pass, where the other ranks wait for it."""


def format_error(error: BaseException) -> str:
    """Return `error` as one line for a log or a terminal."""
    message = " ".join(str(error).split())
    if type(error).__module__ == __name__:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


class ErrorGuard:
    """Suppresses exceptions. Logs the first failure of each task, and the next one only after a success."""

    def __init__(self) -> None:
        self._failing_tasks: set[str] = set()

    @contextmanager
    def suppress(self, task: str) -> Iterator[None]:
        """Run the block. `task` completes the sentence "could not ..."."""
        try:
            yield
        except Exception as error:
            if task not in self._failing_tasks:
                logger.warning("could not %s, and training continues: %s", task, format_error(error))
            self._failing_tasks.add(task)
        else:
            self._failing_tasks.discard(task)
