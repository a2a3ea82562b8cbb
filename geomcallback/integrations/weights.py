"""Switches a model to the weights that its optimizer evaluates and saves."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's part of `tensor`, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def has_evaluation_weights(optimizer: Optimizer) -> bool:
    """Return whether `optimizer`, as a schedule-free one, has `eval` and `train` methods that switch the weights."""
    return all(callable(getattr(optimizer, name, None)) for name in ("eval", "train"))


@contextmanager
def use_optimizer_evaluation_weights(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Run the block with the evaluation weights, and restore the training weights bit for bit.

    The optimizer's own switch there and back rounds, so a copy is kept in host memory.
    """
    with ExitStack() as restore:
        for optimizer in filter(has_evaluation_weights, optimizers):
            groups = optimizer.param_groups
            if getattr(optimizer, "train_mode", None) or any(group.get("train_mode") for group in groups):
                weights = [get_local_tensor(weight) for group in groups for weight in group["params"]]
                restore.callback(_copy_weights, weights, [weight.to("cpu", copy=True) for weight in weights])
                optimizer.eval()  # type: ignore[attr-defined]
                restore.callback(optimizer.train)  # type: ignore[attr-defined]
        yield


def _copy_weights(targets: list[Tensor], sources: list[Tensor]) -> None:
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
