"""Lightning's hooks, for both of its namespaces."""

import os
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from geomcallback.history.state import SavedState
from geomcallback.integrations.base import Integration
from geomcallback.integrations.compat import has_base_named
from geomcallback.integrations.lightning import compat
from geomcallback.integrations.lightning.context import build_context, get_replica_count, list_monitored_keys
from geomcallback.integrations.lightning.signals import StepAccumulator
from geomcallback.integrations.lightning.weight_swap import WeightSwapDetector
from geomcallback.integrations.session import CallbackSession
from geomcallback.models.parallelism import is_fsdp1_wrapper, is_sharded

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = object


class LightningIntegration(Integration, Callback):
    """Steps are those on which Lightning logs the loss: one for each batch that completes an accumulation."""

    callback_bases = ("lightning.pytorch.callbacks.callback:Callback", "pytorch_lightning.callbacks.callback:Callback")

    def __init__(self, callback: object, session: CallbackSession) -> None:
        super().__init__(callback, session)
        self._step = 0
        self._accumulator = StepAccumulator()
        self._monitored_keys: list[str] = []
        self._selection_intervals: list[int] = []
        self._weight_swap: WeightSwapDetector | None = None
        self._checkpoint_observer: compat.CheckpointObserver | None = None
        self._is_save_pending = self._is_sharded = self._has_loss_scaler = False
        self._replica_count = 1

    @staticmethod
    def accepts(first_argument: object) -> bool:
        """Return whether a hook with this first argument comes from a Lightning Trainer."""
        return has_base_named(first_argument, "Trainer") and hasattr(first_argument, "fit_loop")

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self.session.receive_from_worker_process()
        compat.run_after_weight_averaging(trainer)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._release(trainer)
        self.identify_instance(compat.list_callbacks(trainer))
        if not trainer.global_step:
            self.session.load_state(None)
        self._step = self._get_first_step(trainer)
        self._accumulator, self._replica_count = StepAccumulator(), get_replica_count(trainer)
        self._has_loss_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None or (
            trainer.precision == "16-mixed"
        )
        self._monitored_keys = sorted(filter(self.owns_metric_key, list_monitored_keys(trainer)))
        selectors = [x for x in trainer.checkpoint_callbacks if getattr(x, "monitor", None) in self._monitored_keys]
        self._selection_intervals = list(filter(None, map(compat.get_checkpoint_step_interval, selectors)))
        self._update_callback_metrics(trainer)

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: object, batch_idx: int
    ) -> None:
        if self.monitor is None:
            wrapped = trainer.strategy.model
            module = wrapped if wrapped is not None and is_fsdp1_wrapper(wrapped) else pl_module
            self.start(
                module, build_context(trainer, batch, self.key_prefix, self.session.config.texts is None), self._step
            )
            self._is_sharded, self._weight_swap = is_sharded(module), WeightSwapDetector(trainer)
            self._checkpoint_observer = compat.CheckpointObserver(trainer, lambda path: self._note_save(trainer, path))
            self._measure_and_act(trainer)
        self._save_if_pending(trainer)

    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor) -> None:
        if not (pl_module.automatic_optimization or self._has_loss_scaler):
            self._accumulator.backward_loss = loss.detach()

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer) -> None:
        self._accumulator.add_gradients(optimizer, self._is_sharded)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: object, batch: object, batch_idx: int
    ) -> None:
        if self.monitor is None or self._weight_swap is None:
            return
        values = self._accumulator
        values.add_batch(outputs, batch)
        step = trainer.global_step if pl_module.automatic_optimization else self._step + 1
        if step > self._step:
            self._step, self._accumulator = step, StepAccumulator()
            self.monitor.add_signals(
                step,
                values.loss,
                values.grad_norm,
                token_count=values.token_count * self._replica_count,
                may_be_skipped=self._has_loss_scaler,
                is_norm_sharded=self._is_sharded,
            )
        is_selected = any(trainer.global_step % interval == 0 for interval in self._selection_intervals)
        precedes_swap = self._weight_swap.is_possible and compat.will_validate(trainer)
        if precedes_swap:
            self._weight_swap.note_training_weights()
        self._measure_and_act(trainer, force_probe=is_selected, skip_probe=precedes_swap and not is_selected)

    def on_validation_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._weight_swap and not self._weight_swap.is_possible and not trainer.sanity_checking:
            self._measure_and_act(trainer, force_probe=bool(self._monitored_keys))

    def on_validation_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._weight_swap and self._weight_swap.is_possible and batch_idx == dataloader_idx == 0:
            self._weight_swap.check_validation_weights()
            self._measure_and_act(trainer, force_probe=bool(self._monitored_keys), is_validating=True)

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._measure_and_act(trainer, force_probe=bool(self._monitored_keys))

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._measure_and_act(trainer, force_probe=True)
        self._release(trainer)

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        self._release(trainer)

    def on_save_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        self.identify_instance(compat.list_callbacks(trainer))
        self.session.receive_from_worker_process()
        if state := deepcopy(self.monitor.state_dict()) if self.monitor else self.session.export_state():
            checkpoint[self.state_key] = state

    def on_load_checkpoint(self, trainer: "Trainer", pl_module: "LightningModule", checkpoint: dict[str, Any]) -> None:
        self.identify_instance(compat.list_callbacks(trainer))
        self.session.load_state(checkpoint.get(self.state_key))

    def _get_first_step(self, trainer: "Trainer") -> int:
        if trainer.lightning_module.automatic_optimization:
            return trainer.global_step
        saved_step = SavedState.from_dict(self.session.state).step if self.session.state else None
        # A version-1 curve counted each optimizer's steps, and must go on from its last probe.
        last_probe_step = self.session.run_history.last_step if self.session.run_history else None
        return saved_step or max(compat.get_logged_step_count(trainer), last_probe_step or 0)

    def _measure_and_act(
        self, trainer: "Trainer", force_probe: bool = False, skip_probe: bool = False, is_validating: bool = False
    ) -> None:
        skip_probe |= bool(self._weight_swap and self._weight_swap.is_confirmed and not is_validating)
        result = self.measure(self._step, force_probe, skip_probe)
        if result.record:
            self._update_callback_metrics(trainer)
        self._is_save_pending |= result.should_save
        if not is_validating:  # a checkpoint must not be saved while the weights are swapped
            self._save_if_pending(trainer)
        if result.should_stop:
            trainer.should_stop = True

    def _save_if_pending(self, trainer: "Trainer") -> None:
        if self._is_save_pending:
            self._is_save_pending = False
            directory = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
            trainer.save_checkpoint(os.path.join(directory, f"geom-alert-step={self._step}.ckpt"))

    def _note_save(self, trainer: "Trainer", path: str) -> None:
        # Every save overwrites last.ckpt, so by the time that a user loads it, it holds the fault.
        is_last = any(path == getattr(callback, "last_model_path", None) for callback in trainer.checkpoint_callbacks)
        if self.monitor and not is_last:
            self.monitor.register_checkpoint(path, self._step)

    def _update_callback_metrics(self, trainer: "Trainer") -> None:
        for key in self._monitored_keys:
            trainer.callback_metrics[key] = torch.tensor(self.get_metric(key), device=trainer.strategy.root_device)

    def _release(self, trainer: "Trainer") -> None:
        was_running = self.monitor is not None
        if self._checkpoint_observer:
            self._checkpoint_observer.remove()
        self._checkpoint_observer = self._weight_swap = None
        self.finish()
        if was_running and trainer.local_rank == 0 and compat.is_worker_process(trainer):
            self.session.send_to_parent_process()
