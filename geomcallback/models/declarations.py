"""What a model declares about itself, in its config, attributes and getters."""

from collections.abc import Iterator

from torch import nn

_LENGTH_ATTRIBUTES = (
    "max_position_embeddings", "n_positions", "block_size", "max_seq_len", "max_sequence_length",
    "context_length", "max_target_positions",
)  # fmt: skip


def iter_configs(model: nn.Module) -> Iterator[object]:
    """Yield the `config` of each module that has one, the outermost first."""
    return (config for module in model.modules() if (config := vars(module).get("config")) is not None)


def find_config_integer(model: nn.Module, name: str) -> int | None:
    """Return the first non-negative integer attribute `name` of the configs, the model or its children."""
    for holder in (*iter_configs(model), model, *model.children()):
        if type(value := getattr(holder, name, None)) is int and value >= 0:
            return value
    return None


def find_max_length(model: nn.Module) -> int | None:
    """Return the longest input that `model` declares, or else the size of its position embedding table."""
    for name in _LENGTH_ATTRIBUTES:
        if max_length := find_config_integer(model, name):
            return max_length
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and name.rpartition(".")[2].startswith(("pos", "wpe")):
            return module.num_embeddings
    return None


def find_declared_module(model: nn.Module, getter_name: str) -> nn.Module | None:
    """Return the result of the outermost method `getter_name`, such as `get_output_embeddings`."""
    owner = next((module for module in model.modules() if hasattr(type(module), getter_name)), None)
    try:
        return None if owner is None else getattr(owner, getter_name)()
    except NotImplementedError:
        return None
