"""The processes that share a probe. With one process, every method here is a plain call."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from geomcallback import errors
from geomcallback.errors import RankLostError, format_error


class OneRankError(RuntimeError):
    """A process failed at a point where all processes could abandon the work together."""


@dataclass(frozen=True)
class DistributedContext:
    """A worker is one process, or the tensor-parallel group that runs one input together."""

    rank: int = 0
    world_size: int = 1
    leader_ranks: tuple[int, ...] = (0,)  # the first rank of each worker
    worker_index: int = 0
    device: torch.device | None = None  # of this process's model

    @classmethod
    def from_default_group(cls) -> "DistributedContext":
        """Return the context of `torch.distributed`'s default group, or of one process if there is none."""
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        rank, world_size = dist.get_rank(), dist.get_world_size()
        return cls(rank, world_size, tuple(range(world_size)), rank)

    @property
    def worker_count(self) -> int:
        return len(self.leader_ranks)

    @property
    def is_leader(self) -> bool:
        """Whether this process is the first of its worker."""
        return self.leader_ranks[self.worker_index] == self.rank

    def with_device(self, device: torch.device) -> "DistributedContext":
        """Return a context whose collectives run on `device`."""
        return replace(self, device=device)

    def with_group_leader(self, leader_rank: int) -> "DistributedContext":
        """Return a context whose workers are the groups of processes that pass the same `leader_rank`."""
        leader_ranks = tuple(sorted(set(self.gather(lambda: leader_rank))))
        return replace(self, leader_ranks=leader_ranks, worker_index=leader_ranks.index(leader_rank))

    def gather[T](self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every process and return the results by rank. If it raises on one, all raise."""
        if self.world_size == 1:
            return [function()]
        result, failure = None, None
        try:
            result = function()
        except RankLostError:
            raise
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * self.world_size
        # NCCL sends objects through the current device, which is 0 in every process unless the program has set it.
        is_cuda = self.device is not None and self.device.type == "cuda"
        try:
            with torch.cuda.device(self.device) if is_cuda else nullcontext():
                dist.all_gather_object(outcomes, (result, failure and (format_error(failure), type(failure).__name__)))
        except RuntimeError as error:
            raise RankLostError(f"lost contact with another process in a probe: {format_error(error)}") from error
        failures = [(rank, cause) for rank, (_, cause) in enumerate(outcomes) if cause]
        if failures:
            # Callers branch on the error's type, so every process must raise the same one.
            rank, (message, type_name) = failures[0]
            error_type = getattr(errors, type_name, OneRankError)
            raise error_type(f"on rank {rank}: {message}" if error_type is OneRankError else message) from failure
        return [result for result, _ in outcomes]

    def broadcast_from_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every process."""
        return self.gather(lambda: function() if self.rank == 0 else None)[0]  # type: ignore[return-value]

    def run_synchronized[T](self, function: Callable[[], T]) -> T:
        """Call `function` and return this process's result, once it has succeeded on every process."""
        results: list[T] = []
        self.gather(lambda: results.append(function()))
        return results[0]

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over the processes."""
        if self.world_size > 1:
            dist.all_reduce(tensor)


def is_rank_zero() -> bool:
    """Return whether this is the first process of the default group, or the only process."""
    return DistributedContext.from_default_group().rank == 0
