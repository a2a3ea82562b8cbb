"""The monitor for checkpoints, which `sweep` and `watch` share."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from geomcallback.config import MonitorConfig
from geomcallback.distributed import DistributedContext
from geomcallback.errors import format_error
from geomcallback.history.records import Failure
from geomcallback.history.run_history import RunHistory
from geomcallback.history.store import SWEEP_CURVE_PREFIX, find_curves
from geomcallback.models.language_model import inspect_model
from geomcallback.monitoring.context import StepResult, TrainerContext
from geomcallback.monitoring.curve_setup import CurveSetup
from geomcallback.monitoring.factory import build_monitor, validate_config
from geomcallback.monitoring.monitor import Monitor
from geomcallback.planning.protocols import SWEEP_SIZE, RunShape


class CheckpointMonitor:
    """Gives each checkpoint a probe and a health check. It keeps no reference to a model."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    @property
    def run_history(self) -> RunHistory:
        """The curve so far."""
        return self._monitor.run_history

    def measure_checkpoint(
        self, model: nn.Module, step: int, training_loss: float | None = None, tokens_seen: int | None = None
    ) -> StepResult:
        """Measure and record one checkpoint. A failure is returned and not recorded, so it can be retried.

        Args:
            model: The checkpoint's model.
            step: Its step. Nothing is measured unless it follows the last recorded one.
            training_loss: The mean training loss since the previous checkpoint, if known.
            tokens_seen: The training tokens up to `step`, if known.
        """
        monitor = self._monitor
        if self.run_history.last_step is not None and step <= self.run_history.last_step:
            return StepResult()
        try:
            inspected = inspect_model(model, DistributedContext(), monitor.config.forward)
            monitor.measurer.probe.validate(inspected)
        except ValueError as error:
            return StepResult(failure=Failure(step=step, message=format_error(error)))
        monitor.scheduler.next_health_step = step if monitor.config.health_checks else step + 1
        pending = monitor.measure(inspected, step)
        if pending.failure or not pending.probe:
            return StepResult(failure=pending.failure)
        known = {} if training_loss is None else {"training_loss": training_loss}
        probe = replace(pending.probe, tokens_seen=tokens_seen, **known)  # type: ignore[arg-type]
        health = pending.health and replace(pending.health, **known)  # type: ignore[arg-type]
        return monitor.record(replace(pending, probe=probe, health=health))

    def close(self) -> None:
        """Finish pending writes."""
        self._monitor.close()


def open_checkpoint_monitor(
    model: nn.Module,
    config: MonitorConfig,
    *,
    run: str,
    output_directory: str,
    tokenizer: object,
    last_step: int | None,
    list_checkpoints: Callable[[], Mapping[str, int]],
) -> CheckpointMonitor:
    """Return a monitor that continues any earlier sweep of `run` under the same protocol.

    Args:
        model: The model of any one checkpoint.
        config: Without a `protocol`, that of the run's own callback is taken, if it had one.
        run: The run's directory, or its hub name.
        output_directory: The first choice of log directory.
        tokenizer: Used if `config` has none.
        last_step: The step of the last checkpoint, if known.
        list_checkpoints: Returns the step of each checkpoint that exists, by path.

    Raises:
        UnsupportedModelError: The model cannot be measured.
        TextError: There is no usable text.
    """
    is_local = os.path.isdir(run)
    if config.protocol is None and is_local:
        config = replace(config, protocol=_find_live_run(Path(run)))
    dtype = next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)
    context = TrainerContext(
        directory=output_directory,
        run=RunShape(total_steps=last_step or None),
        tokenizer=tokenizer,
        get_training_dtype=lambda: dtype,
        list_checkpoints=list_checkpoints,
        curve_name=SWEEP_CURVE_PREFIX + str(Path(run).resolve() if is_local else run),
        default_size=SWEEP_SIZE,
    )

    def restore_curve(setup: CurveSetup) -> CurveSetup:
        for earlier in find_curves(output_directory).values():
            if earlier.header == setup.run_history.header:
                return replace(
                    setup, run_history=RunHistory.from_lines(earlier.lines, output_directory, config.log_text)
                )
        return setup

    config = validate_config(replace(config, every=1))
    inspected = inspect_model(model, DistributedContext(), config.forward)
    return CheckpointMonitor(build_monitor(inspected, config, context, restore_curve=restore_curve))


def _find_live_run(directory: Path) -> str | None:
    """The log directory of the run's callback. Lightning keeps checkpoints in a subdirectory of it."""
    for candidate in (directory, directory.parent) if directory.name == "checkpoints" else (directory,):
        curves = find_curves(str(candidate))
        live = [name for name, curve in curves.items() if not curve.header.curve.startswith(SWEEP_CURVE_PREFIX)]
        if live:
            return live[-1]
    return None
