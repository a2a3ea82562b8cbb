"""Contains the failures of optional outputs, so that none can cost a probe its dimension."""

import logging
from collections.abc import Callable

from geomcallback.errors import RankLostError, format_error

logger = logging.getLogger("geomcallback")


class ExtraGuard:
    """Logs the first failure of each output."""

    def __init__(self) -> None:
        self._reported_names: set[str] = set()

    def compute[T](self, name: str, function: Callable[[], T], default: T) -> T:
        """Return `function()`, or `default` if it raises."""
        try:
            return function()
        except RankLostError:
            raise
        except Exception as error:
            if name not in self._reported_names:
                self._reported_names.add(name)
                logger.warning("could not compute %s, and the probe goes on without it: %s", name, format_error(error))
            return default
