"""Reads state dicts from files and from distributed checkpoints."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from geomcallback.checkpoints.base import LoadOptions, translate_pickle_error
from geomcallback.checkpoints.compat import MetadataUnpickler, strip_wrapper_names
from geomcallback.errors import format_error


def read_torch_file(path: Path, options: LoadOptions) -> Any:
    """Return the contents of a safetensors or `torch.save` file, with its tensors mapped to memory."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    with translate_pickle_error(path):
        return torch.load(path, "cpu", weights_only=not options.allow_pickle, mmap=zipfile.is_zipfile(path))


def read_weight_files(paths: Iterable[Path], options: LoadOptions) -> dict[str, Tensor]:
    """Return the union of the state dicts in `paths`."""
    return {key: value for path in paths for key, value in read_torch_file(path, options).items()}


def read_distributed_weights(directory: Path, roots: Iterable[str], options: LoadOptions) -> dict[str, Tensor]:
    """Return the unsharded tensors under the first of the top-level keys `roots` that the checkpoint has.

    Raises:
        ValueError: The checkpoint has none of `roots`, or its metadata holds other objects than PyTorch's own.
    """
    from torch.distributed import checkpoint as dcp

    if not options.allow_pickle:
        with translate_pickle_error(directory), (directory / ".metadata").open("rb") as file:
            MetadataUnpickler(file).load()
    reader = dcp.FileSystemReader(directory)
    entries = reader.read_metadata().state_dict_metadata
    for root in roots:
        tensors = {
            key: torch.empty(entry.size, dtype=entry.properties.dtype)
            for key, entry in entries.items()
            if key.startswith(f"{root}.") and isinstance(entry, dcp.TensorStorageMetadata)
        }
        if tensors:
            # PyTorch warns about loading in one process.
            with translate_shard_error(directory), warnings.catch_warnings(action="ignore", category=UserWarning):
                dcp.load(tensors, storage_reader=reader, no_dist=True)
            return {key.removeprefix(f"{root}."): value for key, value in tensors.items()}
    raise ValueError(f"{directory} has no tensors under the keys {list(roots)}; read it with --loader")


@contextmanager
def translate_shard_error(path: Path) -> Iterator[None]:
    """Replace the error of `torch.distributed.checkpoint`, which `except Exception` misses, with a ValueError."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "CheckpointException":  # importing the class takes a second
            raise
        cause, _ = next(iter(error.failures.values()))  # type: ignore[attr-defined]
        raise ValueError(f"{path} is incomplete or does not fit the model ({format_error(cause)})") from error


def remove_wrappers(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` with the keys that the model has when it is not compiled or wrapped."""
    return {strip_wrapper_names(key): value for key, value in state_dict.items()}


def validate_no_missing_keys(name: str | Path, missing_keys: Iterable[str]) -> None:
    """Raise ValueError if there are `missing_keys`, which would keep their random initial values."""
    if missing := sorted(missing_keys):
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}")


def load_weights(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load `state_dict` strictly, whether or not either side was compiled. Raises RuntimeError on a mismatch."""
    model_keys = {strip_wrapper_names(key): key for key in model.state_dict()}
    model.load_state_dict({model_keys.get(key, key): value for key, value in remove_wrappers(state_dict).items()})
