"""Watch the correlation dimension of a language model while it trains.

Names load on first use, so that importing the package, or asking for `--help`, costs nothing.
"""

import logging
import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_EXPORTS = {
    "api": ["measure", "measure_logits", "score_text"],
    "detection.api": ["detect_stages"],
    "errors": ["NoFitError", "NonFiniteError", "RankLostError", "TextError", "UnsupportedModelError"],
    "geometry.degeneration": ["degeneration_profile"],
    "geometry.dimension": ["correlation_dimension"],
    "geometry.entropy": ["byte_entropy", "response_entropy"],
    "geometry.fractal": ["fractal_exponents"],
    "geometry.rank": ["effective_rank"],
    "geometry.recurrences": ["nearest_neighbours"],
    "history.records": ["Alert", "HealthRecord", "MeasurementProtocol", "ProbeRecord", "Stage"],
    "history.run_history": ["RunHistory"],
    "history.store": ["read_history"],
    "integrations.callback": ["GeomCallback"],
    "integrations.loop": ["GeomMonitor"],
    "probe.results": ["Measurement"],
    "probe.stress": ["stress_test"],
    "reporting.plots": ["recurrence_plot"],
}
_MODULE_NAMES = {name: module_name for module_name, names in _EXPORTS.items() for name in names}
__all__ = [
    "Alert",
    "GeomCallback",
    "GeomMonitor",
    "HealthRecord",
    "Measurement",
    "MeasurementProtocol",
    "NoFitError",
    "NonFiniteError",
    "ProbeRecord",
    "RankLostError",
    "RunHistory",
    "Stage",
    "TextError",
    "UnsupportedModelError",
    "byte_entropy",
    "correlation_dimension",
    "degeneration_profile",
    "detect_stages",
    "effective_rank",
    "fractal_exponents",
    "measure",
    "measure_logits",
    "nearest_neighbours",
    "read_history",
    "recurrence_plot",
    "response_entropy",
    "score_text",
    "stress_test",
]

if TYPE_CHECKING:
    from geomcallback.api import measure, measure_logits, score_text
    from geomcallback.detection.api import detect_stages
    from geomcallback.errors import NoFitError, NonFiniteError, RankLostError, TextError, UnsupportedModelError
    from geomcallback.geometry.degeneration import degeneration_profile
    from geomcallback.geometry.dimension import correlation_dimension
    from geomcallback.geometry.entropy import byte_entropy, response_entropy
    from geomcallback.geometry.fractal import fractal_exponents
    from geomcallback.geometry.rank import effective_rank
    from geomcallback.geometry.recurrences import nearest_neighbours
    from geomcallback.history.records import Alert, HealthRecord, MeasurementProtocol, ProbeRecord, Stage
    from geomcallback.history.run_history import RunHistory
    from geomcallback.history.store import read_history
    from geomcallback.integrations.callback import GeomCallback
    from geomcallback.integrations.loop import GeomMonitor
    from geomcallback.probe.results import Measurement
    from geomcallback.probe.stress import stress_test
    from geomcallback.reporting.plots import recurrence_plot
else:  # hidden from type checkers, so that they report a misspelled name

    def __getattr__(name: str) -> object:
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(f"{__name__}.{_MODULE_NAMES[name]}")
        if name == "GeomCallback":
            module.register_trainers()
        return getattr(module, name)


def __dir__() -> list[str]:
    return __all__


class _FallbackHandler(logging.Handler):
    """Prints our lines on standard error, unless the program has configured logging itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"geomcallback: {record.getMessage()}", file=sys.stderr, flush=True)


def _escape_control_characters(record: logging.LogRecord) -> bool:
    """Messages quote file names and others' errors, which must not send commands to a terminal."""
    message = record.getMessage()
    if not message.isprintable():
        record.msg, record.args = "".join(c if c.isprintable() else repr(c)[1:-1] for c in message), ()
    return True


_logger = logging.getLogger(__name__)
_logger.addHandler(_FallbackHandler())
_logger.addFilter(_escape_control_characters)
_logger.setLevel(_logger.level or logging.INFO)
