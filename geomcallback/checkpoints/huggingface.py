"""Loads Transformers models from directories and from the hub."""

import json
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from torch import Tensor, nn

from geomcallback.checkpoints import weights
from geomcallback.checkpoints.base import (
    CheckpointLoader,
    CheckpointMetadata,
    LoadOptionError,
    LoadOptions,
    translate_pickle_error,
)
from geomcallback.checkpoints.compat import strip_wrapper_names
from geomcallback.errors import UnsupportedModelError

_TRAINER_DIRECTORY_NAME = re.compile(r"(?:checkpoint-|step)(\d+)")
_FSDP_SHARD_DIRECTORY = "pytorch_model_fsdp_0"
_WEIGHT_PATTERNS = (
    "model.safetensors",
    "model-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model-*.bin",
    "pytorch_model_fsdp.bin",
)


class HuggingFaceLoader(CheckpointLoader):
    """Reads what `save_pretrained`, a Trainer and Accelerate's `save_state` write."""

    def matches(self, path: Path) -> bool:
        if not path.is_dir():
            return False
        return bool(
            _TRAINER_DIRECTORY_NAME.fullmatch(path.name)
            or _list_weight_files(path)
            or (path / _FSDP_SHARD_DIRECTORY).is_dir()
        )

    def load_model(self, path: Path, options: LoadOptions) -> nn.Module:
        # A Trainer with sharded FSDP, and Accelerate, save no config with the weights.
        config_directory = next((item for item in (path, path.parent) if (item / "config.json").is_file()), None)
        if config_directory is None:
            raise ValueError(
                f"neither {path} nor its parent holds a config.json; save the model's config there, or pass --loader"
            )
        if files := _list_weight_files(path):
            state_dict = weights.read_weight_files(files, options)
            if config_directory == path and all(key == strip_wrapper_names(key) for key in state_dict):
                del state_dict
                return load_pretrained(str(path.absolute()), options)  # never a hub name, even if it is deleted now
        elif (path / _FSDP_SHARD_DIRECTORY).is_dir():
            state_dict = weights.read_distributed_weights(path / _FSDP_SHARD_DIRECTORY, ["model"], options)
        else:
            raise ValueError(f"{path} holds no Transformers weights; if it has another format, pass --loader")
        return load_pretrained(
            str(config_directory.absolute()), options, state_dict=weights.remove_wrappers(state_dict)
        )

    def read_metadata(self, path: Path, options: LoadOptions) -> CheckpointMetadata:
        state_path = path / "trainer_state.json"
        state = json.loads(state_path.read_bytes()) if state_path.is_file() else {}
        name_match = _TRAINER_DIRECTORY_NAME.fullmatch(path.name)
        return CheckpointMetadata(
            step=int(name_match[1]) if name_match else state.get("global_step"),
            total_steps=state.get("max_steps") or None,
            tokens_seen=state.get("num_input_tokens_seen") or None,
            training_losses=tuple(
                (log["step"], float(log["loss"])) for log in state.get("log_history", ()) if "loss" in log
            ),
        )


def load_pretrained(
    name: str, options: LoadOptions, revision: str | None = None, state_dict: dict[str, Tensor] | None = None
) -> nn.Module:
    """Load the causal language model in a directory or a hub repository, with `state_dict` as its weights if given.

    Raises:
        ValueError: It lacks weights, is not a causal language model, or needs an option that allows its code.
    """
    if not Path(name).is_dir() and is_local_path(name):
        raise ValueError(f"{name} is not a model's directory")
    transformers, device = import_transformers(), options.resolve_device()
    source = {"revision": revision or "main", "trust_remote_code": options.trust_remote_code}
    loading = {
        "device_map": "auto" if options.device is None and device.type == "cuda" else device,
        "weights_only": not options.allow_pickle,
        "output_loading_info": True,
    }
    try:
        with translate_pickle_error(name):
            if state_dict is None:
                model, report = transformers.AutoModelForCausalLM.from_pretrained(name, **source, **loading)
            else:  # only the concrete class takes a state dict
                config = transformers.AutoConfig.from_pretrained(name, **source)
                model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
                model, report = model_class.from_pretrained(None, config=config, state_dict=state_dict, **loading)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name} needs its own code; if you trust it, pass --trust-remote-code") from error
        if "Unrecognized configuration class" in str(error):
            raise UnsupportedModelError(f"{name} is not a causal language model") from error
        raise
    weights.validate_no_missing_keys(name, report["missing_keys"])
    return model


def is_local_path(name: str) -> bool:
    """Return whether `name` must not be looked up on the hub, even if it does not exist."""
    path = Path(name)
    return name.startswith((".", "/", "~")) or len(path.parts) > 2 or path.exists()


def import_transformers() -> ModuleType:
    """Import Transformers with its progress bars and warnings off. Raises LoadOptionError if it is not installed."""
    if not find_spec("transformers"):
        raise LoadOptionError("loading this model requires Transformers: install geomcallback's huggingface extra")
    import transformers

    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return transformers


def _list_weight_files(directory: Path) -> list[Path]:
    return next((files for pattern in _WEIGHT_PATTERNS if (files := sorted(directory.glob(pattern)))), [])
