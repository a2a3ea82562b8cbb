"""Tells the user about a run: terminal lines, the `on_alert` function and the sinks. It runs on rank 0 only."""

import logging
import math
from collections import Counter

from geomcallback.config import MonitorConfig
from geomcallback.errors import ErrorGuard
from geomcallback.history.records import Alert, ProbeRecord, Stage
from geomcallback.monitoring.measurer import PendingMeasurement
from geomcallback.planning.planner import Planner
from geomcallback.sinks.base import SinkContext, Update
from geomcallback.sinks.output import RunOutput

logger = logging.getLogger("geomcallback")
_ESTIMATE_TOLERANCE = 1.05  # the estimate rounds counts up, so a plan within the budget can show slightly over it


class Reporter:
    """None of its methods raises. It claims the log directory when `prepare` is first called.

    Args:
        planner: For the first line, which states the expected cost. None outside training.
    """

    def __init__(
        self, config: MonitorConfig, context: SinkContext, previous_directory: str | None, planner: Planner | None
    ) -> None:
        self._config, self._context, self._planner = config, context, planner
        self._previous_directory = previous_directory
        self._output: RunOutput | None = None
        self._guard = ErrorGuard()
        self._logged_once: set[str] = set()
        history = context.run_history.history
        self._stage = history[-1].stage if history else Stage.UNDETERMINED

    @property
    def directory(self) -> str:
        """The log directory."""
        return self._output.directory if self._output else self._previous_directory or self._context.directory

    def prepare(self) -> None:
        """Claim the log directory. This compares the history with what is stored, so call it before adding records."""
        if self._output is None:
            with self._guard.suppress("open the log directory"):
                self._output = RunOutput(self._context, self._previous_directory)
                protocol = self._context.run_history.header.protocol
                logger.info("%s; %slogging to %s", protocol, self._describe_plan(), self.directory)

    def report(self, update: Update, pending: PendingMeasurement) -> None:
        """Report one step. The history is written first, so that it is on disk when `on_alert` runs."""
        if self._output:
            self._output.write(update)
        if failure := pending.failure:
            logger.warning("the probe at step %d failed, and training continues: %s", failure.step, failure.message)
        if pending.health_error:
            self._log_once(
                pending.health_error, f"the health check at step {update.step} failed: {pending.health_error}"
            )
        if update.probe and math.isfinite(update.probe.perplexity):
            self._describe_probe(update.probe)
        for alert in update.alerts:
            self._log_alert(alert)
            if callable(on_alert := self._config.on_alert):
                with self._guard.suppress(f"call on_alert at step {alert.step}"):
                    on_alert(alert)

    def close(self) -> None:
        """Finish pending writes, and summarize a training run."""
        if self._output:
            self._output.close()
            if self._planner and (history := self._context.run_history.history):
                self._log_once(f"summary {len(history)}", self._summarize(history[-1]), logging.INFO)

    def _log_alert(self, alert: Alert) -> None:
        run_history = self._context.run_history
        probe = run_history.history[-1] if run_history.history else None
        if any(alert in branch.alerts and probe in branch.history for branch in run_history.abandoned):
            logger.warning(
                "the resumed run repeats its earlier attempt exactly, up to the %s at step %d. %s",
                *(alert.kind, alert.step, alert.action),
            )
        else:
            logger.warning("%s", alert)

    def _describe_probe(self, probe: ProbeRecord) -> None:
        if probe.problem:
            logger.warning("no dimension at step %d: %s", probe.step, probe.problem)
        elif len(probe.measured_documents) < len(probe.document_dimensions):
            message = (
                f"at step {probe.step} the model needs near-exact windows, so to stay within max_overhead, probes "
                "measure the dimension of fewer documents or of none; geom_probe/document_count says how many"
            )
            self._log_once("skipped documents", message, logging.INFO)
        if self._planner and probe.stage not in (self._stage, Stage.UNDETERMINED):  # an alert explains that one
            logger.info("step %d: stage %s; %s", probe.step, probe.stage, _format_values(probe))
        self._stage = probe.stage

    def _summarize(self, probe: ProbeRecord) -> str:
        run_history = self._context.run_history
        condition = (f"in stage {probe.stage}", "with a warning in force", "with a critical alert in force")[
            probe.alert_level
        ]
        kinds = Counter(kind for kind, _ in {(alert.kind, alert.since) for alert in run_history.alerts})
        alerts = (
            "alerts: " + ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items())) if kinds else "no alerts"
        )
        return (
            f"finished at step {probe.step} {condition}; {_format_values(probe)}; {alerts}. "
            f"For the curves, run: geomcallback report {self.directory}"
        )

    def _describe_plan(self) -> str:
        planner = self._planner
        if planner is None:
            return ""
        if (estimate := planner.estimate_plan()) is None:
            interval = f"every {planner.probe_interval} steps" if planner.probe_interval else "at growing intervals"
            return f"probes {interval}; "
        count, cost = estimate
        if not planner.total_budget:
            return f"{count} probes, at an unknown cost (pass tokens_per_step); "
        fraction = cost / planner.total_budget * planner.max_overhead
        is_too_short = fraction > _ESTIMATE_TOLERANCE * planner.max_overhead and not planner.probe_interval
        note = " (the run is too short for max_overhead)" if is_too_short else ""
        return f"about {count} probes, which with the health checks add {fraction:.2%} to training operations{note}; "

    def _log_once(self, key: str, message: str, level: int = logging.WARNING) -> None:
        if key not in self._logged_once:
            self._logged_once.add(key)
            logger.log(level, "%s", message)


def _format_values(probe: ProbeRecord) -> str:
    dimension = f"dimension {probe.corr_dim:.2f}" if math.isfinite(probe.corr_dim) else "no dimension"
    return f"{dimension}, perplexity {probe.perplexity:.4g}"
