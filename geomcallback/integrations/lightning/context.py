"""Reads what the monitor needs to know from a Lightning Trainer."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.utils.data import DataLoader

from geomcallback.data.rows import EvaluationData, find_max_row_length
from geomcallback.integrations.base import find_token_ids, get_weight_dtype
from geomcallback.integrations.compat import has_base_named
from geomcallback.integrations.lightning import compat
from geomcallback.integrations.weights import use_optimizer_evaluation_weights
from geomcallback.models.state_isolation import isolate_rng_state
from geomcallback.monitoring.context import TrainerContext
from geomcallback.planning.protocols import RunShape
from geomcallback.sinks.base import TrainerLogging

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.loggers import Logger

_TRACKER_LOGGERS = {"wandb": "WandbLogger", "mlflow": "MLFlowLogger"}


def build_context(trainer: "Trainer", batch: object, key_prefix: str, needs_evaluation_data: bool) -> TrainerContext:
    """Return the context of a run whose first batch is `batch`."""
    module = trainer.lightning_module
    board = next((logger for logger in trainer.loggers if has_base_named(logger, "TensorBoardLogger")), None)
    directory = trainer.log_dir or trainer.default_root_dir  # a collective, which every rank must call
    trackers = {
        name: logger
        for name, class_name in _TRACKER_LOGGERS.items()
        for logger in trainer.loggers
        if has_base_named(logger, class_name)
    }
    loggers = {
        f"{type(logger).__name__} (logger {index})": partial(_log_metrics, logger)
        for index, logger in enumerate(trainer.loggers)
        if not has_base_named(logger, "TensorBoardLogger") and logger not in trackers.values()
    }
    writer = getattr(board, "experiment", None) if trainer.is_global_zero else None
    tokenizers = (getattr(owner, "tokenizer", None) for owner in (module, getattr(trainer, "datamodule", None)))
    precision = str(trainer.precision)
    dtype = torch.bfloat16 if "bf16" in precision else torch.float16 if "16" in precision else get_weight_dtype(module)
    return TrainerContext(
        directory=str(board.log_dir) if board else os.path.join(directory, "geom"),
        run=_build_run_shape(trainer, batch),
        tokenizer=next((tokenizer for tokenizer in tokenizers if tokenizer is not None), None),
        evaluation=_get_evaluation_data(trainer) if needs_evaluation_data else None,
        logging=TrainerLogging(event_writer=writer, trackers=trackers, loggers=loggers, key_prefix=key_prefix),
        use_evaluation_weights=partial(_use_evaluation_weights, trainer),
        get_training_dtype=lambda: dtype,
    )


def get_replica_count(trainer: "Trainer") -> int:
    """Return the number of ranks that read different batches."""
    return (getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas", 1)


def list_monitored_keys(trainer: "Trainer") -> set[str]:
    """Return the metric keys on which callbacks and schedulers decide, or with which checkpoints are named."""
    callbacks = compat.list_callbacks(trainer)
    keys = {getattr(reader, "monitor", None) for reader in (*callbacks, *trainer.lr_scheduler_configs)}
    for callback in trainer.checkpoint_callbacks:
        keys.update(re.findall(r"\{([^{}:]+)", getattr(callback, "filename", None) or ""))
    return {key for key in keys if isinstance(key, str)}


def _build_run_shape(trainer: "Trainer", batch: object) -> RunShape:
    ids, total_steps = find_token_ids(batch), trainer.estimated_stepping_batches
    # `max_steps` and a checkpoint's interval count the steps of each optimizer.
    optimizer_count = max(1, len(trainer.optimizers))
    if trainer.max_steps > 0 and optimizer_count > 1:
        total_steps = min(total_steps, math.ceil(trainer.max_steps / optimizer_count))
    intervals = filter(None, map(compat.get_checkpoint_step_interval, trainer.checkpoint_callbacks))
    batch_count = get_replica_count(trainer) * trainer.accumulate_grad_batches
    return RunShape(
        total_steps=int(total_steps) if 0 < total_steps < math.inf else None,
        tokens_per_step=None if ids is None else ids.numel() * batch_count,
        sequence_length=find_max_row_length(trainer.train_dataloader) or (None if ids is None else ids.shape[1]),
        checkpoint_interval=min(intervals, default=0) // optimizer_count or None,
    )


def _get_evaluation_data(trainer: "Trainer") -> object:
    loaders = trainer.val_dataloaders
    if loaders is None:
        with isolate_rng_state(trainer.strategy.root_device):
            loaders = compat.load_validation_loaders(trainer)
    return _wrap_loaders(loaders)


def _wrap_loaders(loaders: object) -> object:
    loaders = getattr(loaders, "iterables", loaders)  # a CombinedLoader
    if isinstance(loaders, (list, tuple)) and loaders and isinstance(loaders[0], DataLoader):
        loaders = loaders[0] if len(loaders) == 1 else dict(enumerate(loaders))
    if isinstance(loaders, Mapping):
        return {str(name): _wrap_loaders(loader) for name, loader in loaders.items()} or None
    return None if loaders is None else EvaluationData(loaders, getattr(loaders, "collate_fn", None))


@contextmanager
def _use_evaluation_weights(trainer: "Trainer") -> Iterator[None]:
    with use_optimizer_evaluation_weights(trainer.optimizers), compat.use_averaged_weights(trainer):
        yield


def _log_metrics(logger: "Logger", step: int, scalars: dict[str, float]) -> None:
    """`module.log` would drop values that fall between the trainer's logging steps."""
    logger.log_metrics(scalars, step=step)
