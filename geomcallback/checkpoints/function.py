"""Loads checkpoints with the user's function."""

from pathlib import Path

from torch import nn

from geomcallback.checkpoints.base import CheckpointLoader, LoadOptionError, LoadOptions, import_callable
from geomcallback.checkpoints.names import find_step
from geomcallback.checkpoints.weights import translate_shard_error

_CHECKPOINT_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".pkl", ".npz"}


class FunctionLoader(CheckpointLoader):
    """The loader of `--loader MODULE:FUNCTION`, where `FUNCTION(path)` returns the model."""

    def __init__(self, name: str) -> None:
        self._function = import_callable("--loader", name)

    def matches(self, path: Path) -> bool:
        return has_checkpoint_name(path)

    def load_model(self, path: Path, options: LoadOptions) -> nn.Module:
        with translate_shard_error(path):
            model = self._function(path)
        if not isinstance(model, nn.Module):
            raise LoadOptionError(f"the function of --loader must return a torch.nn.Module, got {type(model).__name__}")
        is_on_cpu = all(parameter.is_cpu for parameter in model.parameters())
        return model.to(options.resolve_device()) if is_on_cpu else model


def has_checkpoint_name(path: Path) -> bool:
    """Return whether `path` is a directory or a weight file with a step in its name."""
    return find_step(path.name) is not None and (path.suffix in _CHECKPOINT_SUFFIXES or path.is_dir())
