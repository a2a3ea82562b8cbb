"""Loads Lightning checkpoints, whole or sharded."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

from torch import nn

from geomcallback.checkpoints import compat, weights
from geomcallback.checkpoints.base import (
    CheckpointLoader,
    CheckpointMetadata,
    LoadOptionError,
    LoadOptions,
    import_callable,
)

_SHARDED_METADATA_NAME = "meta.pt"


class LightningLoader(CheckpointLoader):
    """Builds the class of `--module` from the hyperparameters in a `.ckpt` file or a sharded directory."""

    def matches(self, path: Path) -> bool:
        return path.suffix == ".ckpt" or ((path / _SHARDED_METADATA_NAME).is_file() and (path / ".metadata").is_file())

    def load_model(self, path: Path, options: LoadOptions) -> nn.Module:
        module_class, contents = _import_module_class(path, options), _read_contents(path, options)
        if path.is_dir():  # ModelParallelStrategy and FSDPStrategy use different keys
            contents["state_dict"] = weights.read_distributed_weights(path, ["state_dict", "model"], options)
        module = _build_module(module_class, contents, options)
        try:
            module.configure_model()
        except Exception:
            # Sharding needs a process group, and is not needed here if the layers exist already.
            if (
                weights.remove_wrappers(module.state_dict()).keys()
                != weights.remove_wrappers(contents["state_dict"]).keys()
            ):
                raise
        module.on_load_checkpoint(contents)
        weights.load_weights(module, contents["state_dict"])
        return module.to(options.resolve_device())

    def read_metadata(self, path: Path, options: LoadOptions) -> CheckpointMetadata:
        _import_module_class(path, options)
        contents = _read_contents(path, options)
        # A metric with a slash in a file name puts each checkpoint of one run in its own directory.
        states = contents.get("callbacks", {}).values()
        directories = sorted(
            str(state["dirpath"]) for state in states if isinstance(state, dict) and "dirpath" in state
        )
        return CheckpointMetadata(step=compat.get_lightning_step(contents), run_id="\n".join(directories) or None)


def _import_module_class(path: Path, options: LoadOptions) -> type:
    if options.module is None:
        raise LoadOptionError(f"{path} is a Lightning checkpoint: name its class with --module package.module:Class")
    return import_callable("--module", options.module)


def _read_contents(path: Path, options: LoadOptions) -> dict[str, Any]:
    if (path / "zero_to_fp32.py").exists():
        raise ValueError(f"{path} holds DeepSpeed shards, which only DeepSpeed can merge; read it with --loader")
    return weights.read_torch_file(path / _SHARDED_METADATA_NAME if path.is_dir() else path, options)


def _build_module(module_class: type, contents: dict[str, Any], options: LoadOptions) -> Any:
    """Do what `load_from_checkpoint` does, which would also call any function that the hyperparameters name."""
    arguments = dict(contents.get("hyper_parameters", {}))
    instantiator = compat.pop_lightning_instantiator(arguments)
    parameters = inspect.signature(module_class).parameters
    if (name := contents.get("hparams_name")) in parameters and name not in (*arguments, "kwargs"):
        arguments = {name: contents["hyper_parameters"]}  # they were passed as one object
    if instantiator and options.allow_pickle:
        return pkgutil.resolve_name(instantiator)(module_class, arguments)
    if any(isinstance(value, dict) and "class_path" in value for value in arguments.values()) and instantiator:
        raise LoadOptionError("the hyperparameters name classes to build; if you trust them, pass --allow-pickle")
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return module_class(
        **{key: value for key, value in arguments.items() if key in parameters or (takes_any_keyword and key[0] != "_")}
    )
