"""The interface of a checkpoint loader."""

import os
import pickle
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn


class LoadOptionError(ValueError):
    """An option is missing or wrong for every checkpoint, so skipping one would not help."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How to load checkpoints. No code in a checkpoint runs unless an option allows it.

    Attributes:
        device: The device of the model. Default: the best available.
        trust_remote_code: Whether a Transformers model may run its own code.
        allow_pickle: Whether a pickle may hold more than tensors and plain values.
        module: The LightningModule class, as `MODULE:CLASS`.
    """

    device: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    module: str | None = None

    def resolve_device(self) -> torch.device:
        """Return the device to load a model on."""
        return torch.device(self.device or torch.accelerator.current_accelerator(check_available=True) or "cpu")


@dataclass(frozen=True, kw_only=True)
class CheckpointMetadata:
    """What a checkpoint records about its run. Every field is optional.

    Attributes:
        step: The training step. Default: the number in the checkpoint's name.
        total_steps: The planned length of the run.
        tokens_seen: The training tokens so far.
        training_losses: The logged pairs of step and training loss.
        run_id: A value that is equal for the checkpoints of one run, wherever they lie.
        tokenizer: A hub name or a directory with the tokenizer, if the checkpoint has none.
    """

    step: int | None = None
    total_steps: int | None = None
    tokens_seen: int | None = None
    training_losses: tuple[tuple[int, float], ...] = ()
    run_id: str | None = None
    tokenizer: str | None = None


class CheckpointLoader(Protocol):
    """Reads one format of checkpoint. Subclass it, and list an instance in `registry.CHECKPOINT_LOADERS`."""

    def matches(self, path: Path) -> bool:
        """Return whether the file or directory `path` has this format. Called often, so it must not load weights."""

    def load_model(self, path: Path, options: LoadOptions) -> nn.Module:
        """Return the model on the device of `options`. Raise any exception if the checkpoint is incomplete."""

    def read_metadata(self, path: Path, options: LoadOptions) -> CheckpointMetadata:
        """Return what the checkpoint records about its run. Raise any exception if the checkpoint is incomplete."""
        return CheckpointMetadata()


def import_callable(option: str, name: str) -> Any:
    """Import `MODULE:NAME`, also from the working directory. Raises LoadOptionError, which names `option`."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python` itself would
    try:
        value = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise LoadOptionError(f"{option} must be an importable MODULE:NAME, got {name!r} ({error})") from error
    if not callable(value):
        raise LoadOptionError(f"{option} must name a function or a class, got the {type(value).__name__} {name!r}")
    return value


@contextmanager
def translate_pickle_error(name: str | Path) -> Iterator[None]:
    """Replace the error of a restricted unpickler with a ValueError that names the option."""
    try:
        yield
    except pickle.UnpicklingError as error:
        message = f"{name} is damaged, or holds more than weights; if you trust it, pass --allow-pickle"
        raise ValueError(message) from error
