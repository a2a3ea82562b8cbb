"""Loads the model and the tokenizer that a command names."""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from torch import nn

from geomcallback.checkpoints.base import LoadOptions
from geomcallback.checkpoints.discovery import find_loader
from geomcallback.checkpoints.function import FunctionLoader
from geomcallback.checkpoints.huggingface import import_transformers, is_local_path, load_pretrained
from geomcallback.data.tokenizer import Tokenizer

_TOKENIZER_PATTERNS = ("tokenizer*", "vocab.*", "*.model", "tekken.json")


def load_model_and_tokenizer(
    name: str, options: LoadOptions, revision: str | None, loader_name: str | None, tokenizer_name: str | None
) -> tuple[nn.Module, Tokenizer | None]:
    """Load one checkpoint of any known format, or a hub model.

    Raises:
        ValueError: `name` is not a complete model, or needs an option.
    """
    path = Path(name)
    loader = FunctionLoader(loader_name) if loader_name else find_loader(path)
    with redirect_stdout(sys.stderr):  # quantization libraries print banners
        model = loader.load_model(path, options) if loader else load_pretrained(name, options, revision)
    base_name = loader.read_metadata(path, options).tokenizer if loader else None
    return model, load_tokenizer(tokenizer_name, (name, base_name), options)


def load_tokenizer(name: str | None, locations: Iterable[str | None], options: LoadOptions) -> Tokenizer | None:
    """Load the tokenizer `name`, or else the first that one of the directories or hub models `locations` has."""
    if name is not None:
        import_transformers()
        return Tokenizer.load(name, options.trust_remote_code)
    for location in filter(None, locations if find_spec("transformers") else ()):
        has_files = any(any(Path(location).glob(pattern)) for pattern in _TOKENIZER_PATTERNS)
        if has_files or not is_local_path(location):
            import_transformers()
            if tokenizer := Tokenizer.load_if_saved(location, options.trust_remote_code):
                return tokenizer
    return None
