"""Loads `torch.distributed.checkpoint` directories in one process, whatever number of ranks wrote them.

It expects `dcp.save({"model": get_model_state_dict(model), ...})`, and a `model.py` with `build_model()`.
PyTorch unpickles the checkpoint's metadata without restriction, so use it only on checkpoints that you trust.

geomcallback watch checkpoints val.jsonl --tokenizer gpt2 --loader distributed_checkpoint:load_model
"""

from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from model import build_model


def load_model(path: Path) -> torch.nn.Module:
    model = build_model()
    dcp.load({"model": model.state_dict()}, checkpoint_id=path, no_dist=True)  # in place; optimizer state is not read
    return model
