"""Reads what the monitor needs to know from a Hugging Face Trainer."""

import os
from functools import partial
from typing import TYPE_CHECKING

import torch

from geomcallback.data.rows import EvaluationData, find_max_row_length
from geomcallback.errors import UnsupportedModelError
from geomcallback.integrations.base import find_token_ids, get_weight_dtype
from geomcallback.integrations.compat import has_base_named
from geomcallback.integrations.huggingface import compat
from geomcallback.integrations.weights import use_optimizer_evaluation_weights
from geomcallback.models.state_isolation import isolate_rng_state
from geomcallback.monitoring.context import TrainerContext
from geomcallback.planning.protocols import RunShape
from geomcallback.sinks.base import TrainerLogging

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback

_TRACKER_CALLBACKS = {"wandb": "WandbCallback", "mlflow": "MLflowCallback", "trackio": "TrackioCallback"}
# TensorBoard gets our scalars directly, and the terminal gets our own lines.
_SKIPPED_CALLBACKS = (
    "GeomCallback",
    "TensorBoardCallback",
    "ProgressCallback",
    "PrinterCallback",
    "NotebookProgressCallback",
)
_HOOK_ARGUMENTS = ("model", "processing_class", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader")


def validate_parallelism(trainer: "Trainer") -> None:
    """Raise UnsupportedModelError if the Trainer splits a sequence or a layer over ranks."""
    for name, kind in (("cp_size", "context"), ("sp_size", "sequence"), ("tp_size", "tensor")):
        if (size := compat.get_parallel_size(trainer, name)) > 1:
            raise UnsupportedModelError(
                f"{kind} parallelism is not supported in the Hugging Face Trainer: {name} must be 1, got {size}"
            )


def build_context(trainer: "Trainer", batches: list[object], key_prefix: str, curve_name: str | None) -> TrainerContext:
    """Return the context of a run whose first step has `batches`."""
    args, callbacks = trainer.args, trainer.callback_handler.callbacks
    writer = next(filter(None, (getattr(callback, "tb_writer", None) for callback in callbacks)), None)
    trackers = {
        name: callback
        for name, class_name in _TRACKER_CALLBACKS.items()
        for callback in callbacks
        if has_base_named(callback, class_name)
    }
    loggers = {
        f"{type(callback).__name__} (callback {index})": partial(_call_on_log, trainer, callback)
        for index, callback in enumerate(callbacks)
        if not has_base_named(callback, *_SKIPPED_CALLBACKS, *_TRACKER_CALLBACKS.values())
    }
    assert trainer.model is not None
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else get_weight_dtype(trainer.model)
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # inside Accelerate's wrapper
    return TrainerContext(
        directory=writer.get_logdir() if writer else os.path.join(compat.get_run_directory(trainer), "geom"),
        run=_build_run_shape(trainer, batches),
        tokenizer=trainer.processing_class,
        evaluation=_get_evaluation_data(trainer),
        logging=TrainerLogging(event_writer=writer, trackers=trackers, loggers=loggers, key_prefix=key_prefix),
        use_evaluation_weights=partial(use_optimizer_evaluation_weights, [optimizer] if optimizer else []),
        get_training_dtype=lambda: dtype,
        curve_name=curve_name,
    )


def _build_run_shape(trainer: "Trainer", batches: list[object]) -> RunShape:
    args, state = trainer.args, trainer.state
    shapes = [ids.shape for ids in map(find_token_ids, batches) if ids is not None]
    checkpoint_interval = state.save_steps if args.save_strategy == "steps" else None
    return RunShape(
        total_steps=state.max_steps,
        tokens_per_step=sum(shape.numel() for shape in shapes) * args.world_size or None,
        sequence_length=getattr(args, "max_length", None)  # TRL's configs have it
        or find_max_row_length(trainer.train_dataset, trainer.data_collator)
        or max((shape[1] for shape in shapes), default=None),
        checkpoint_interval=int(checkpoint_interval) if checkpoint_interval else None,
    )


def _get_evaluation_data(trainer: "Trainer") -> object:
    def read_set(name: str | None, rows: object) -> EvaluationData:
        if not compat.customizes_evaluation_loader(trainer):
            return EvaluationData(rows, trainer.data_collator)
        with isolate_rng_state(trainer.args.device):
            return EvaluationData(trainer.get_eval_dataloader(name))

    data = trainer.eval_dataset
    if isinstance(data, dict):
        return {name: read_set(name, rows) for name, rows in data.items()}
    return None if data is None else read_set(None, data)


def _call_on_log(trainer: "Trainer", callback: "TrainerCallback", step: int, logs: dict[str, float]) -> None:
    """`trainer.log` would clear `should_log`, and put our values where other callbacks expect the last loss."""
    arguments = {name: getattr(trainer.callback_handler, name) for name in _HOOK_ARGUMENTS}
    callback.on_log(trainer.args, trainer.state, trainer.control, logs=logs, **arguments)
