"""The monitor for a hand-written training loop."""

import os
import posixpath
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import fsspec
import torch
from torch import Tensor, nn

from geomcallback.config import MonitorConfig, validate_integer
from geomcallback.distributed import DistributedContext, is_rank_zero
from geomcallback.history.records import Alert, Failure, HealthRecord, MeasurementProtocol, ProbeRecord
from geomcallback.history.schema import JsonObject
from geomcallback.integrations.loop_observer import LoopObserver
from geomcallback.integrations.weights import use_optimizer_evaluation_weights
from geomcallback.models.language_model import inspect_model
from geomcallback.models.parallelism import is_replicated, is_sharded, unwrap_model
from geomcallback.monitoring.context import StepResult, TrainerContext
from geomcallback.monitoring.factory import build_monitor, validate_config
from geomcallback.monitoring.measurer import PendingMeasurement
from geomcallback.planning.protocols import RunShape


class GeomMonitor:
    """Monitors a hand-written loop. Create it before training, and call `step` after each optimizer step.

    With a DDP-wrapped or sharded model, make every call on every rank.

    Args:
        model: Any causal language model.
        texts: As for `GeomCallback`. Default: the built-in prose.
        tokenizer: A tokenizer or its name. Default: `model.tokenizer`.
        log_dir: The log directory, as a path or a URL.
        total_steps: The planned number of optimizer steps.
        tokens_per_step: The training tokens of one step, over all ranks. With `total_steps`, it decides the
            protocol and the number of probes.
        sequence_length: The length of the training sequences, which caps `context`.
        save: A function of the step, for on_alert="checkpoint" or "stop". Default: the weights go to `log_dir`.
        **options: Every other option of `GeomCallback`.

    Attributes:
        should_stop: True after a critical alert under on_alert="stop". The loop must then break.

    Raises:
        UnsupportedModelError: The model cannot be measured.
        TextError: There is no usable text.
        OSError: `log_dir` is not writable.
        ValueError: An option is invalid.
    """

    def __init__(
        self,
        model: nn.Module,
        texts: object = None,
        tokenizer: object = None,
        log_dir: str | os.PathLike[str] = "runs/geom",
        *,
        total_steps: int | None = None,
        tokens_per_step: int | None = None,
        sequence_length: int | None = None,
        save: Callable[[int], object] | None = None,
        **options: Any,
    ) -> None:
        run = RunShape(total_steps=total_steps, tokens_per_step=tokens_per_step, sequence_length=sequence_length)
        for name, value in vars(run).items():
            validate_integer(name, value, 1, also=None)
        self._config = validate_config(MonitorConfig(texts=texts, tokenizer=tokenizer, **options))
        is_model_sharded = is_sharded(unwrap_model(model))
        if is_model_sharded and save is None and self._config.on_alert in ("checkpoint", "stop"):
            raise ValueError(
                f"on_alert={self._config.on_alert!r} with a sharded model needs save=, a function of the step"
            )
        # A bare model may be monitored on one rank alone, so it must not wait for the others.
        is_distributed = is_model_sharded or is_replicated(model)
        distributed = DistributedContext.from_default_group() if is_distributed else DistributedContext()
        self._model = inspect_model(model, distributed, self._config.forward)
        self._observer = observer = LoopObserver(model)
        self._context = TrainerContext(
            directory=os.fspath(log_dir),
            run=run,
            use_evaluation_weights=lambda: use_optimizer_evaluation_weights(observer.optimizers),
            get_training_dtype=observer.get_training_dtype,
        )
        self._save = save
        try:
            self._monitor = build_monitor(self._model, self._config, self._context)
        except Exception:
            observer.remove_hooks()
            raise
        # Recorded at the first call of `step`, since these may be the weights of a run that is being resumed.
        self._initial_measurement: PendingMeasurement | None = self._monitor.measure(self._model, 0)
        self.should_stop = False

    @property
    def history(self) -> list[ProbeRecord]:
        """One record for each probe."""
        return self._monitor.run_history.history

    @property
    def health_checks(self) -> list[HealthRecord]:
        """One record for each health check."""
        return self._monitor.run_history.health_checks

    @property
    def alerts(self) -> list[Alert]:
        """The alerts, in the order in which they fired."""
        return self._monitor.run_history.alerts

    @property
    def failures(self) -> list[Failure]:
        """The probes that could not be run."""
        return self._monitor.run_history.failures

    @property
    def protocol(self) -> MeasurementProtocol:
        """What the curve measures."""
        return self._monitor.run_history.header.protocol

    def step(
        self, step: int, loss: Tensor | float | None = None, grad_norm: Tensor | float | None = None
    ) -> ProbeRecord | None:
        """Take in one step, and measure whatever is due. It adds no device synchronization between measurements.

        Args:
            step: The number of completed optimizer steps. A call with 0 before the loop returns the first record.
            loss: That step's training loss.
            grad_norm: Its gradient norm before clipping, as `clip_grad_norm_` returns it.

        Returns:
            The latest probe that this call recorded, or None. The first call also records the probe of step 0.

        Raises:
            RankLostError: Another rank failed inside a sharded forward pass.
        """
        monitor, step = self._monitor, int(step)
        initial_record = self._record_initial_measurement(step) if self._initial_measurement else None
        if step > monitor.last_step:
            token_count = (step - monitor.last_step) * (self._context.run.tokens_per_step or 0)
            may_be_skipped = self._observer.pop_was_skipped()
            monitor.add_signals(step, loss, grad_norm, token_count=token_count, may_be_skipped=may_be_skipped)
        return self._act(monitor.step(self._model, step)) or initial_record

    def saved(self, step: int, path: str | os.PathLike[str]) -> None:
        """Note that `path` holds the checkpoint of `step`, so that an alert can name the last healthy one."""
        self._monitor.register_checkpoint(os.fspath(path), int(step))

    def close(self) -> None:
        """Probe the last step, if that has not been done, and finish pending writes."""
        if self._initial_measurement:
            self._record_initial_measurement(0)
        self._act(self._monitor.step(self._model, self._monitor.last_step, force_probe=True))
        self._monitor.close()
        self._observer.remove_hooks()

    def state_dict(self) -> JsonObject:
        """Return the state to keep in a checkpoint: plain values, with no text or token ids."""
        return deepcopy(self._monitor.state_dict())

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        """Continue from the result of `state_dict`, as on a resume or a roll-back.

        Raises:
            ValueError: `state` has a newer format.
        """
        monitor = build_monitor(self._model, self._config, self._context, state)
        self._monitor.close()
        self._monitor, self._initial_measurement, self.should_stop = monitor, None, False

    def _record_initial_measurement(self, step: int) -> ProbeRecord | None:
        pending, self._initial_measurement = self._initial_measurement, None
        assert pending is not None
        is_untrained = pending.probe and pending.probe.perplexity >= self._model.info.vocab_size / 2
        is_first_interval = step <= (1 if self._config.every == "auto" else int(self._config.every))
        return self._act(self._monitor.record(pending)) if is_untrained or is_first_interval else None

    def _act(self, result: StepResult) -> ProbeRecord | None:
        self.should_stop |= result.should_stop
        if result.should_save:
            (self._save or self._save_weights)(self._monitor.last_step)
        return result.record

    def _save_weights(self, step: int) -> None:
        if is_rank_zero():
            with fsspec.open(posixpath.join(self._context.directory, f"geom-alert-step={step}.pt"), "wb") as file:
                torch.save(self._model.root.state_dict(), file)
