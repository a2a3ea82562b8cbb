"""Reads each step's loss and gradient norm without waiting for the device, and makes all ranks agree on them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallback.detection.triggers import StepSignals
from geomcallback.distributed import DistributedContext

type Scalar = Tensor | float | None


@dataclass(slots=True)
class _PendingStep:
    step: int
    loss: Scalar
    grad_norm: Scalar
    token_count: int
    may_be_skipped: bool | None
    is_norm_sharded: bool
    sums: Tensor | None = None  # over ranks: loss, ranks with a loss, squared norm, ranks with a norm, tokens
    copy_event: torch.cuda.Event | None = None


class StepSignalReader:
    """Values on an accelerator are read one step late, when their copy to the host has finished."""

    def __init__(self, distributed: DistributedContext, device: torch.device, token_count: int | None) -> None:
        self._distributed, self._device = distributed, device
        self._pending: _PendingStep | None = None
        self._token_count = token_count

    @property
    def token_count(self) -> int | None:
        """The training tokens so far, or None if unknown."""
        if self._token_count is None:
            return None
        return self._token_count + (self._pending.token_count if self._pending else 0)

    def submit(
        self,
        step: int,
        loss: Scalar,
        grad_norm: Scalar,
        token_count: int,
        may_be_skipped: bool | None,
        is_norm_sharded: bool,
    ) -> list[StepSignals]:
        """Start reading one step's values, and return the signals of the steps that are ready.

        `token_count` is this rank's estimate for all ranks. With `is_norm_sharded`, `grad_norm` covers only this
        rank's shard. Every rank must call this at every step.
        """
        ready = self.flush()
        loss, grad_norm = _to_local_scalar(loss), _to_local_scalar(grad_norm)
        self._pending = pending = _PendingStep(step, loss, grad_norm, token_count, may_be_skipped, is_norm_sharded)
        if self._distributed.world_size > 1:
            pending.sums = self._sum_over_ranks(pending)
        values = (loss, grad_norm) if pending.sums is None else (pending.sums,)
        tensors = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
        if not tensors:
            return ready + self.flush()
        if tensors[0].is_cuda:
            if pending.sums is None:
                pending.loss, pending.grad_norm = _start_copy(loss), _start_copy(grad_norm)
            else:
                pending.sums = pending.sums.to("cpu", non_blocking=True)
            pending.copy_event = torch.cuda.current_stream(tensors[0].device).record_event()
        return ready

    def flush(self) -> list[StepSignals]:
        """Return the signals of the pending step. This waits for that step, and for no later work."""
        pending, self._pending = self._pending, None
        if pending is None:
            return []
        if pending.copy_event is not None and not pending.copy_event.query():
            pending.copy_event.synchronize()
        if pending.sums is None:
            loss, grad_norm = (None if value is None else float(value) for value in (pending.loss, pending.grad_norm))
            token_count = pending.token_count
        else:
            loss_sum, loss_count, squared_norm, norm_count, token_sum = pending.sums.tolist()
            loss = loss_sum / loss_count if loss_count else None
            grad_norm = math.sqrt(squared_norm / (1 if pending.is_norm_sharded else norm_count)) if norm_count else None
            token_count = round(token_sum / self._distributed.world_size)
        if self._token_count is not None:
            self._token_count += token_count
        return [StepSignals(pending.step, loss, grad_norm, pending.may_be_skipped)]

    def _sum_over_ranks(self, pending: _PendingStep) -> Tensor:
        host_values = [0, pending.loss is not None, 0, pending.grad_norm is not None, pending.token_count]
        is_cuda = self._device.type == "cuda"
        sums = torch.tensor(host_values, dtype=torch.float64, device="cpu", pin_memory=is_cuda)
        sums = sums.to(self._device, non_blocking=is_cuda)
        for index, value in ((0, pending.loss), (2, pending.grad_norm)):
            if value is not None:
                sums[index].add_(value)
        sums[2].square_()
        self._distributed.all_reduce_sum(sums)
        return sums


def _to_local_scalar(value: Scalar) -> Scalar:
    if not isinstance(value, Tensor):
        return value
    tensor = value.detach() if value.requires_grad else value
    if hasattr(tensor, "full_tensor"):  # a DTensor
        tensor = tensor.full_tensor()
    return tensor.mean() if tensor.ndim else tensor


def _start_copy(value: Scalar) -> Scalar:
    return value.to("cpu", non_blocking=True) if isinstance(value, Tensor) else value
