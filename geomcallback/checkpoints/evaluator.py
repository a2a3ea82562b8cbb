"""Feeds checkpoints to the monitors of a run's curves, one model in memory at a time."""

import gc
import os
import statistics
import sys
import weakref
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Self

from torch import nn

from geomcallback.checkpoints.base import LoadOptionError, LoadOptions
from geomcallback.checkpoints.discovery import Checkpoint, is_overwritten
from geomcallback.checkpoints.loading import load_tokenizer
from geomcallback.config import MonitorConfig
from geomcallback.errors import format_error
from geomcallback.history.run_history import RunHistory
from geomcallback.monitoring.factory import validate_config
from geomcallback.monitoring.offline import CheckpointMonitor, open_checkpoint_monitor

OUTPUT_DIRECTORY_NAME = "geom-sweep"


class CheckpointEvaluator:
    """Measures the checkpoints of one run. Each training stage has its own monitor and output directory.

    Args:
        run: The run's directory or hub name.
        output_directory: Where to write. Default: `geom-sweep` in the run's directory, or in the working directory.
        config: The monitor's options.
        options: How to load the tokenizer.
        tokenizer_name: A hub name or a directory. Default: the checkpoints' own tokenizer.
    """

    def __init__(
        self,
        run: str,
        output_directory: str | None,
        config: MonitorConfig,
        options: LoadOptions,
        tokenizer_name: str | None,
    ) -> None:
        self._run, self._output_directory, self._options = run, output_directory, options
        self._config = validate_config(config)  # now, since the first checkpoint may be hours away
        self._tokenizer = load_tokenizer(tokenizer_name, (), options)
        self._monitors: dict[str, CheckpointMonitor] = {}
        self._checkpoints: Sequence[Checkpoint] = ()
        self._unreadable: set[Checkpoint] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for monitor in self._monitors.values():
            monitor.close()

    @property
    def histories(self) -> dict[str, RunHistory]:
        """The history of each stage, with the results of earlier sweeps."""
        return {stage: self._monitors[stage].run_history for stage in sorted(self._monitors)}

    @property
    def has_critical_alert(self) -> bool:
        """Whether any history holds a critical alert."""
        return any(alert.severity == "critical" for history in self.histories.values() for alert in history.alerts)

    def is_pending(self, checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` is later than the last one of its stage that is known to be measured."""
        monitor = self._monitors.get(checkpoint.stage)
        last_step = monitor.run_history.last_step if monitor else None
        return last_step is None or checkpoint.step > last_step

    def evaluate(self, checkpoint: Checkpoint, checkpoints: Sequence[Checkpoint], last_step: int | None) -> str | None:
        """Load and measure `checkpoint`, unless an earlier sweep did.

        Args:
            checkpoint: The checkpoint to measure.
            checkpoints: All that exist, among which an alert names a healthy one.
            last_step: The run's last step, for checkpoints that do not record it.

        Returns:
            None, or the cause of a failure. Nothing is recorded after a failure, so it can be tried again.

        Raises:
            ValueError: An option is wrong, or the first model or the texts cannot be measured at all.
        """
        self._checkpoints = checkpoints
        try:
            with redirect_stdout(sys.stderr):  # quantization libraries print banners
                model = checkpoint.load_model()
        except LoadOptionError:
            raise
        except Exception as error:
            self._unreadable.add(checkpoint)
            return "it was deleted or rewritten" if checkpoint.has_changed() else format_error(error)
        self._unreadable.discard(checkpoint)
        problem = (
            "it changed while it was loaded"
            if checkpoint.has_changed()
            else self._measure(model, checkpoint, last_step)
        )
        references = [weakref.ref(module) for module in model.modules()]
        del model
        if any(reference() is not None for reference in references):
            gc.collect()  # a reference cycle would keep this model in memory beside the next
        return problem

    def _measure(self, model: nn.Module, checkpoint: Checkpoint, last_step: int | None) -> str | None:
        metadata = checkpoint.metadata
        if checkpoint.stage not in self._monitors:
            self._monitors[checkpoint.stage] = self._open_monitor(model, checkpoint, metadata.total_steps or last_step)
        if not self.is_pending(checkpoint):
            return None
        monitor = self._monitors[checkpoint.stage]
        previous_step = monitor.run_history.last_step or 0
        losses = [loss for step, loss in metadata.training_losses if previous_step < step <= checkpoint.step]
        training_loss = statistics.fmean(losses) if losses else None
        result = monitor.measure_checkpoint(model, checkpoint.step, training_loss, metadata.tokens_seen)
        return result.failure.message if result.failure else None

    def _open_monitor(self, model: nn.Module, checkpoint: Checkpoint, last_step: int | None) -> CheckpointMonitor:
        local_names = (os.path.abspath(item.name) for item in self._checkpoints if item.fingerprint is not None)
        locations = (*local_names, self._run, checkpoint.metadata.tokenizer)
        self._tokenizer = self._tokenizer or load_tokenizer(None, locations, self._options)
        is_local, stage = checkpoint.fingerprint is not None, checkpoint.stage
        default = Path(self._run, OUTPUT_DIRECTORY_NAME) if is_local else Path(OUTPUT_DIRECTORY_NAME, self._run)
        directory = self._output_directory or str(default)

        def list_checkpoints() -> dict[str, int]:
            candidates = (item for item in self._checkpoints if item.stage == stage and item not in self._unreadable)
            return {item.name: item.step for item in candidates if not (is_overwritten(item) or item.has_changed())}

        return open_checkpoint_monitor(
            model,
            self._config,
            run=self._run,
            output_directory=f"{directory.rstrip('/')}/{stage}" if stage else directory,
            tokenizer=self._tokenizer,
            last_step=last_step,
            list_checkpoints=list_checkpoints,
        )
