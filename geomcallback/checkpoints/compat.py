"""Every private name of PyTorch and Lightning that loading checkpoints depends on."""

import pickle
import re
from collections.abc import Mapping
from typing import Any

# Wrappers of torch.compile, FSDP and activation checkpointing put their attribute's name in state dict keys.
_WRAPPER_NAME = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# The globals in the `.metadata` pickle of torch.distributed.checkpoint, beside dtypes and its metadata classes.
_METADATA_GLOBALS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *((module, name) for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
}


def strip_wrapper_names(key: str) -> str:
    """Return the state dict key that the parameter has in the model without wrappers."""
    return _WRAPPER_NAME.sub("", key)


class MetadataUnpickler(pickle.Unpickler):
    """Reads the metadata of a distributed checkpoint, which PyTorch unpickles without restriction."""

    def find_class(self, module: str, name: str) -> Any:
        """Return a metadata class or a dtype. Raises UnpicklingError for any other global."""
        if (module, name) in _METADATA_GLOBALS:
            return super().find_class(module, name)
        if module in ("torch", "torch.distributed.checkpoint.metadata") and "." not in name:
            value = super().find_class(module, name)
            is_metadata_class = module != "torch" and isinstance(value, type) and value.__module__ == module
            if is_metadata_class or type(value).__name__ == "dtype":
                return value
        raise pickle.UnpicklingError(f"{module}.{name} is not checkpoint metadata")


def get_lightning_step(contents: Mapping[str, Any]) -> int:
    """Return the step on the loggers' axis. With several optimizers, `global_step` counts the steps of each."""
    global_step = int(contents["global_step"])
    loop_state = contents.get("loops", {}).get("fit_loop", {})
    logged_step = loop_state.get("epoch_loop.state_dict", {}).get("_batches_that_stepped")
    batches = loop_state.get("epoch_loop.batch_progress", {}).get("total")
    if logged_step is None or batches is None:
        return global_step
    # That counter advances after the batch's hooks, so a checkpoint that one of them saves is one behind.
    return min(global_step, logged_step + (batches["completed"] < batches["processed"]))


def pop_lightning_instantiator(hyperparameters: dict[str, Any]) -> str | None:
    """Remove and return the import path of the function with which LightningCLI builds the module."""
    return hyperparameters.pop("_instantiator", None)
