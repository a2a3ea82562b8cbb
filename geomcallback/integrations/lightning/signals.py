"""Collects the loss, the gradient norm and the tokens of one optimizer step from Lightning's hooks."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from geomcallback.integrations.base import find_token_ids
from geomcallback.integrations.weights import get_local_tensor


@dataclass
class StepAccumulator:
    """The values since the last optimizer step. They stay on their device."""

    loss: Tensor | None = None
    grad_norm: Tensor | None = None
    token_count: int = 0
    backward_loss: Tensor | None = None  # under manual optimization, `training_step` need not return one

    def add_batch(self, outputs: object, batch: object) -> None:
        """Add one batch. Lightning has already divided its loss by the number of accumulated batches."""
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        loss = loss.detach() if isinstance(loss, Tensor) else self.backward_loss
        if loss is not None:
            self.loss = loss if self.loss is None else self.loss + loss
        if (ids := find_token_ids(batch)) is not None:
            self.token_count += ids.numel()

    def add_gradients(self, optimizer: Optimizer, is_sharded: bool) -> None:
        """Add the unclipped gradients of one optimizer. Under sharding these are this rank's only."""
        gradients = [grad for group in optimizer.param_groups for x in group["params"] if (grad := x.grad) is not None]
        if is_sharded:
            gradients = list(map(get_local_tensor, gradients))
        if gradients := [grad for grad in gradients if not grad.is_sparse and grad.numel()]:
            norm = torch.nn.utils.get_total_norm(gradients)
            self.grad_norm = norm if self.grad_norm is None else torch.hypot(self.grad_norm, norm)
