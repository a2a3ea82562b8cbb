"""The Hugging Face Trainer's hooks."""

import os
from typing import TYPE_CHECKING

from torch import Tensor

from geomcallback.integrations.base import Integration, find_token_ids
from geomcallback.integrations.compat import has_base_named
from geomcallback.integrations.huggingface import compat
from geomcallback.integrations.huggingface.context import build_context, validate_parallelism
from geomcallback.integrations.session import CallbackSession

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
else:
    TrainerCallback = object


class HuggingFaceIntegration(Integration, TrainerCallback):
    """The state lies in `state.stateful_callbacks`, which every checkpoint stores."""

    callback_bases = ("transformers.trainer_callback:TrainerCallback",)

    def __init__(self, callback: object, session: CallbackSession) -> None:
        super().__init__(callback, session)
        self._trainer: Trainer | None = None
        self._resumed_checkpoint: str | None = None
        self._retried_curve_name: str | None = None
        self._accumulated_loss: Tensor | None = None
        self._suspended_save_limit: int | None = None
        self._has_loss_scaler = False
        self._world_size = 1

    @staticmethod
    def accepts(first_argument: object) -> bool:
        """Return whether a hook with this first argument comes from a Hugging Face Trainer."""
        return has_base_named(first_argument, "TrainingArguments")

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        trainer, self._resumed_checkpoint = compat.find_training_call()
        # auto_find_batch_size restarts a run that did not end. The new attempt takes over its log directory.
        self._retried_curve_name = None
        if self.monitor and args.auto_find_batch_size and trainer is self._trainer:
            self._retried_curve_name = self.monitor.run_history.header.curve
        self._restore_save_limit()
        self.finish()
        self._trainer, self._accumulated_loss, self._world_size = trainer, None, args.world_size
        self._has_loss_scaler = args.fp16 or getattr(trainer.accelerator, "scaler", None) is not None
        handler = trainer.callback_handler
        self.identify_instance(handler.callbacks)
        validate_parallelism(trainer)
        # Early stopping must find our metric, so it goes after us. The list that is being iterated stays as it is.
        handler.callbacks = sorted(handler.callbacks, key=lambda other: has_base_named(other, "EarlyStoppingCallback"))
        self.session.load_state(_get_stored_states(state).get(self.state_key))
        if exported := self.session.export_state():
            _get_stored_states(state)[self.state_key] = exported

    def on_step_begin(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        self._restore_save_limit()
        if self.monitor is None and (trainer := self._trainer) and trainer.model is not None:
            context = build_context(
                trainer, compat.read_step_locals().batches, self.key_prefix, self._retried_curve_name
            )
            monitor = self.start(trainer.model, context, state.global_step)
            if self._resumed_checkpoint:
                monitor.register_checkpoint(self._resumed_checkpoint, state.global_step)
            self._measure_and_act(state, control)

    def on_substep_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        self._accumulated_loss = self._add_loss(compat.read_step_locals().loss)

    def on_step_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        if self.monitor is None:
            return
        batches, loss, grad_norm = compat.read_step_locals()
        loss, self._accumulated_loss = self._add_loss(loss), None
        token_count = self._world_size * sum(ids.numel() for ids in map(find_token_ids, batches) if ids is not None)
        self.monitor.add_signals(
            state.global_step, loss, grad_norm, token_count=token_count, may_be_skipped=self._has_loss_scaler
        )
        self._measure_and_act(state, control)

    def on_epoch_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        # Training may end here, and by `on_train_end` the best checkpoint may have replaced the weights.
        is_last_epoch = control.should_training_stop or (state.epoch or 0) >= state.num_train_epochs
        self._measure_and_act(state, control, force_probe=is_last_epoch)

    def on_evaluate(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        # Any other key would enter the default objective of a hyperparameter search, and the notebook's table.
        key, metrics = (args.metric_for_best_model or "").removeprefix("eval_"), kwargs["metrics"]
        if self._trainer and self.owns_metric_key(key) and isinstance(metrics, dict):
            self._measure_and_act(state, control, force_probe=True)
            metrics[f"eval_{key}"] = self.get_metric(key)

    def on_save(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        if self.monitor and self._trainer:
            path = os.path.join(compat.get_run_directory(self._trainer), f"checkpoint-{state.global_step}")
            self.monitor.register_checkpoint(path, state.global_step)

    def on_train_end(
        self, args: "TrainingArguments", state: "TrainerState", control: "TrainerControl", **kwargs: object
    ) -> None:
        self._restore_save_limit()
        self.finish()
        self._trainer = None

    def _add_loss(self, loss: Tensor | None) -> Tensor | None:
        return loss if loss is None or self._accumulated_loss is None else self._accumulated_loss + loss

    def _measure_and_act(self, state: "TrainerState", control: "TrainerControl", force_probe: bool = False) -> None:
        if self.monitor is None or self._trainer is None:
            return
        result = self.measure(state.global_step, force_probe)
        _get_stored_states(state)[self.state_key] = self.monitor.state_dict()
        if result.should_save:
            # Until the next step, no rotation may delete this checkpoint or the last healthy one.
            args = self._trainer.args
            self._suspended_save_limit, args.save_total_limit = (
                args.save_total_limit or self._suspended_save_limit,
                None,
            )
            should_save = control.should_save
            compat.save_checkpoint(self._trainer)
            control.should_save = should_save
        if result.should_stop:
            control.should_training_stop = True

    def _restore_save_limit(self) -> None:
        if self._trainer and self._suspended_save_limit is not None:
            self._trainer.args.save_total_limit, self._suspended_save_limit = self._suspended_save_limit, None


def _get_stored_states(state: "TrainerState") -> dict[str, dict[str, object]]:
    return state.stateful_callbacks  # type: ignore[return-value]
