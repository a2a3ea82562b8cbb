"""Every checkpoint loader. To add one, put its class in a module of this package and add a line here."""

from pkgutil import resolve_name

from geomcallback.checkpoints.base import CheckpointLoader

# The first loader that matches a path reads it.
CHECKPOINT_LOADERS: list[CheckpointLoader] = [
    resolve_name("geomcallback.checkpoints.lightning:LightningLoader")(),
    resolve_name("geomcallback.checkpoints.peft:PeftLoader")(),
    resolve_name("geomcallback.checkpoints.huggingface:HuggingFaceLoader")(),
]
