"""Learns through PyTorch's hooks what a hand-written loop does not tell the monitor."""

import weakref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from geomcallback.integrations.base import get_weight_dtype
from geomcallback.models.parallelism import unwrap_model


class _AutocastRecorder:
    """A forward pre-hook that notes the autocast dtype of the first training step. It can be pickled with the model."""

    def __init__(self, model: nn.Module) -> None:
        self.has_seen_forward = False
        self.dtype: torch.dtype | None = None
        self._device_type = next(model.parameters()).device.type
        self.remove = model.register_forward_pre_hook(self).remove

    def __call__(self, module: nn.Module, args: object) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            self.has_seen_forward = True
            if torch.is_autocast_enabled(self._device_type):
                self.dtype = torch.get_autocast_dtype(self._device_type)


class LoopObserver:
    """Finds the model's optimizers, whether they took the last step, and the dtype of the forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_own_optimizer: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        self._has_stepped = False
        reference = weakref.ref(self)

        def after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if observer := reference():
                observer._note_step(optimizer)

        self._remove_step_hook = weakref.finalize(self, register_optimizer_step_post_hook(after_step).remove)
        self._autocast = _AutocastRecorder(model)

    def remove_hooks(self) -> None:
        """Stop observing."""
        self._remove_step_hook()
        self._autocast.remove()

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of the model that have taken a step."""
        return [optimizer for optimizer, is_own in self._is_own_optimizer.items() if is_own]

    def pop_was_skipped(self) -> bool | None:
        """Return whether a loss scaler may have skipped the step since the last call. None if no optimizer is known."""
        self._autocast.remove()
        has_stepped, self._has_stepped = self._has_stepped, False
        if has_stepped:
            return False
        return True if self.optimizers else None

    def get_training_dtype(self) -> torch.dtype:
        """Return the dtype of the logits in training. If it was not seen, assume bfloat16 autocast on a GPU."""
        dtype = get_weight_dtype(unwrap_model(self._model))
        if self._autocast.has_seen_forward:
            return self._autocast.dtype or dtype
        return torch.bfloat16 if dtype == torch.float32 and next(self._model.parameters()).is_cuda else dtype

    def _note_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._is_own_optimizer:
            weights = set(map(id, self._model.parameters()))
            self._is_own_optimizer[optimizer] = any(
                id(x) in weights for g in optimizer.param_groups for x in g["params"]
            )
        # A loss scaler calls a fused optimizer even for a step that it skips, and marks it with `found_inf`.
        self._has_stepped |= self._is_own_optimizer[optimizer] and not hasattr(optimizer, "found_inf")
