"""Loads PEFT adapters onto their base model."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from torch import Tensor, nn

from geomcallback.checkpoints import weights
from geomcallback.checkpoints.base import CheckpointMetadata, LoadOptions
from geomcallback.checkpoints.huggingface import HuggingFaceLoader, load_pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CONFIG_NAME = "adapter_config.json"


class PeftLoader(HuggingFaceLoader):
    """Reads an adapter of any PEFT method, also when tokens were added to the base model."""

    def matches(self, path: Path) -> bool:
        return (path / _CONFIG_NAME).is_file()

    def load_model(self, path: Path, options: LoadOptions) -> nn.Module:
        import peft

        config = peft.PeftConfig.from_pretrained(str(path.absolute()))
        base_name = config.base_model_name_or_path
        if not base_name:
            raise ValueError(f"{path / _CONFIG_NAME} has no base_model_name_or_path; read it with --loader")
        files = sorted(path.glob("adapter_model.*"))[-1:]  # safetensors if both formats exist
        if not files:
            raise ValueError(f"{path} holds no adapter_model.safetensors")
        state_dict = weights.remove_wrappers(weights.read_weight_files(files, options))
        base_model = cast("PreTrainedModel", load_pretrained(base_name, options, config.revision))
        _resize_vocabulary(base_model, state_dict)
        config.inference_mode = True
        model = peft.get_peft_model(base_model, config)
        expected_keys = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
        weights.validate_no_missing_keys(path, expected_keys - state_dict.keys())
        peft.set_peft_model_state_dict(model, state_dict)
        return model.eval()

    def read_metadata(self, path: Path, options: LoadOptions) -> CheckpointMetadata:
        base_name = json.loads((path / _CONFIG_NAME).read_bytes()).get("base_model_name_or_path")
        return replace(super().read_metadata(path, options), tokenizer=base_name)


def _resize_vocabulary(model: "PreTrainedModel", state_dict: Mapping[str, Tensor]) -> None:
    """Give `model` the vocabulary size of the embedding or the head that was saved with the adapter."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in layers]
    suffixes = tuple(f".{name}{infix}.weight" for name in names for infix in ("", ".base_layer"))
    for key, tensor in state_dict.items():
        if key.endswith(suffixes) and len(tensor) != layers[0].num_embeddings:
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
            return
