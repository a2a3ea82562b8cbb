"""Loads nanoGPT checkpoints. Copy this file beside its `model.py`, and save each checkpoint as `ckpt_{iter_num}.pt`.

geomcallback sweep out data/shakespeare/val.bin --token-dtype uint16 --loader nanogpt:load_model
"""

from pathlib import Path

import torch
from model import GPT, GPTConfig


def load_model(path: Path) -> torch.nn.Module:
    checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
    model = GPT(GPTConfig(**checkpoint["model_args"]))
    # torch.compile, which nanoGPT uses by default, adds this prefix.
    model.load_state_dict({key.removeprefix("_orig_mod."): value for key, value in checkpoint["model"].items()})
    return model
