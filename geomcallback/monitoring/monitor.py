"""The one monitor behind both trainers, the plain loop and the command line. It coordinates, and owns no algorithm."""

import math
import time
from dataclasses import dataclass, field, replace

import torch

from geomcallback.config import MonitorConfig
from geomcallback.detection.detector import Detector
from geomcallback.detection.triggers import StepSignals, StepWatcher
from geomcallback.errors import ErrorGuard
from geomcallback.history.files import StoredFile
from geomcallback.history.records import Alert, Entry, HealthRecord, Trigger
from geomcallback.history.run_history import RunHistory
from geomcallback.history.schema import JsonObject
from geomcallback.history.state import SavedState
from geomcallback.models.language_model import LanguageModel
from geomcallback.models.state_isolation import isolate_rng_state
from geomcallback.monitoring.context import StepResult, TrainerContext
from geomcallback.monitoring.measurer import Measurer, PendingMeasurement
from geomcallback.monitoring.reporter import Reporter
from geomcallback.monitoring.scheduler import Scheduler
from geomcallback.monitoring.signals import Scalar, StepSignalReader
from geomcallback.sinks.base import Update

_EMPTY_RESULT = StepResult()


@dataclass(kw_only=True)
class Monitor:
    """`build_monitor` returns one. Every rank that shares the model makes the same calls.

    After construction only `RankLostError` escapes its methods.
    """

    config: MonitorConfig
    context: TrainerContext
    run_history: RunHistory
    device: torch.device
    measurer: Measurer
    scheduler: Scheduler
    detector: Detector
    signal_reader: StepSignalReader
    step_watcher: StepWatcher
    reporter: Reporter | None  # None on other ranks than 0
    checkpoints: dict[str, int]  # step by path
    earlier_curves: list[list[str]]
    health_row_length: int
    last_step: int
    _trigger: tuple[Trigger, StepSignals] | None = None
    _guard: ErrorGuard = field(default_factory=ErrorGuard)

    def add_signals(
        self,
        step: int,
        loss: Scalar = None,
        grad_norm: Scalar = None,
        *,
        token_count: int = 0,
        may_be_skipped: bool | None = False,
        is_norm_sharded: bool = False,
    ) -> None:
        """Take in the values of optimizer step `step`. `StepSignalReader.submit` describes the arguments."""
        self.last_step = step
        for signals in self.signal_reader.submit(step, loss, grad_norm, token_count, may_be_skipped, is_norm_sharded):
            self._observe_signals(signals)

    def step(self, model: LanguageModel, step: int, force_probe: bool = False, skip_probe: bool = False) -> StepResult:
        """Measure and record whatever is due after `step` optimizer steps."""
        scheduler = self.scheduler
        is_probe_due = (force_probe or step >= scheduler.next_probe_step) and not skip_probe
        if not (is_probe_due or step >= scheduler.next_health_step or self._trigger):
            return _EMPTY_RESULT
        return self.record(self.measure(model, step, is_probe_due))

    def measure(self, model: LanguageModel, step: int, includes_probe: bool = True) -> PendingMeasurement:
        """Run the health check if one is due, and a probe unless `step` has had one. Nothing is recorded."""
        if self.device.type == "cuda":  # or queued training work would be timed as measurement
            torch.cuda.synchronize(self.device)
        for signals in self.signal_reader.flush():
            self._observe_signals(signals)
        self.scheduler.pause_training_clock(step)
        last_probe_step = self.run_history.last_step
        includes_probe &= last_probe_step is None or step > last_probe_step
        request = self.scheduler.build_request(step) if includes_probe else None
        return self.measurer.measure(model, step, request, self._start_health_record(step))

    def record(self, pending: PendingMeasurement) -> StepResult:
        """Label the results of `measure`, add them to the history, report them, and plan the next measurements."""
        if not (pending.probe or pending.health or pending.failure):
            self.scheduler.advance(pending.step, [], 0)
            return _EMPTY_RESULT
        start_time = time.perf_counter()
        with isolate_rng_state(self.device, seed=False):  # loggers and `on_alert` may draw random numbers
            if self.reporter:
                self.reporter.prepare()
            update = self._detect(pending)
            entries: list[Entry] = [entry for entry in (update.health, update.probe, pending.failure) if entry]
            for entry in (*entries, *update.alerts):
                self.run_history.add(entry)
            if self.reporter:
                self.reporter.report(update, pending)
        seconds = sum(record.seconds for record in (update.health, update.probe) if record)
        self.scheduler.advance(pending.step, entries, seconds + time.perf_counter() - start_time)
        action, alerts = self.config.on_alert, update.alerts
        return StepResult(
            record=update.probe,
            failure=pending.failure,
            alerts=alerts,
            should_save=bool(alerts) and action in ("checkpoint", "stop"),
            should_stop=action == "stop" and any(alert.severity == "critical" for alert in alerts),
        )

    def register_checkpoint(self, path: str, step: int) -> None:
        """Note that `path` holds the weights of `step`, so that an alert can name it."""
        self.checkpoints[path] = step
        self.scheduler.note_checkpoint(step)

    def state_dict(self) -> JsonObject:
        """Return the state for a checkpoint. It shares containers with this monitor, so it costs microseconds."""
        return SavedState(
            lines=self.run_history.lines,
            directory=self.reporter.directory if self.reporter else self.context.directory,
            checkpoints=self.checkpoints,
            earlier_curves=self.earlier_curves,
            step=self.last_step,
            tokens_seen=self.signal_reader.token_count,
            signals=self.step_watcher.state_dict(),
            health_row_length=self.health_row_length,
        ).to_dict()

    def close(self) -> None:
        """Finish pending writes."""
        if self.reporter:
            with isolate_rng_state(self.device, seed=False):
                self.reporter.close()

    def _observe_signals(self, signals: StepSignals) -> None:
        trigger = self.step_watcher.observe(signals)
        # While outputs are not finite, every step would trigger a check.
        if trigger and not self.detector.is_non_finite and (self._trigger is None or trigger == "non_finite"):
            self._trigger = (trigger, signals)

    def _start_health_record(self, step: int) -> HealthRecord | None:
        """The step signals of a health check, or None if none is due."""
        is_scheduled, trigger, watcher = step >= self.scheduler.next_health_step, self._trigger, self.step_watcher
        if not (is_scheduled or trigger):
            return None
        record = HealthRecord(
            step=step,
            is_scheduled=is_scheduled,
            training_loss=watcher.get_mean("health_loss"),
            grad_norm=watcher.get_mean("health_grad_norm"),
        )
        if trigger:
            kind, signals = trigger
            loss = math.nan if signals.loss is None else signals.loss
            record = replace(record, trigger=kind, trigger_step=signals.step, trigger_loss=loss)
        return record

    def _detect(self, pending: PendingMeasurement) -> Update:
        health, probe = pending.health, pending.probe
        alerts: list[Alert] = []
        if health:
            self._trigger = None
            if health.is_scheduled:
                self.step_watcher.reset_after_scheduled_check()
            health, alerts = self.detector.observe_health(health)
        if probe:
            if self.signal_reader.token_count is not None:
                probe = replace(probe, tokens_seen=self.signal_reader.token_count)
            if math.isfinite(training_loss := self.step_watcher.get_mean("probe_loss")):
                probe = replace(probe, training_loss=training_loss)
            self.step_watcher.reset_after_probe()
            probe, probe_alerts = self.detector.observe_probe(probe)
            alerts += probe_alerts
        return Update(
            step=pending.step,
            probe=probe,
            health=health,
            alerts=tuple(map(self._attach_checkpoint, alerts)),
            pairs=pending.mapped_document,
            state_map=pending.state_map,
        )

    def _attach_checkpoint(self, alert: Alert) -> Alert:
        healthy_step = alert.last_healthy_step
        if healthy_step is None:
            return replace(alert, message=f"{alert.message} No step so far was healthy.")
        path = None
        with self._guard.suppress("list the checkpoints"):
            listed = self.context.list_checkpoints() if self.context.list_checkpoints else self.checkpoints
            for step, candidate in sorted(((step, path) for path, step in listed.items()), reverse=True):
                is_healthy = step <= healthy_step and self.detector.engine.is_healthy(step)
                if is_healthy and (self.context.list_checkpoints or StoredFile(candidate).exists()):
                    path = candidate
                    break
        location = f"the last healthy checkpoint is {path}" if path else "no healthy checkpoint exists"
        message = f"{alert.message} The last healthy step was {healthy_step}; {location}."
        return replace(alert, message=message, checkpoint=path)
