"""One way to call a model, with batch-first inputs and outputs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from geomcallback.models.adapter import ForwardCandidate, extract_logits
from geomcallback.models.parallelism import gather_full_tensor, is_distributed_tensor
from geomcallback.models.precision import CastPolicy, apply_precision

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

type Observer = AbstractContextManager[object]


@dataclass(frozen=True, kw_only=True)
class ForwardCall:
    """A forward function with the precision policy and the layout that it needs."""

    root: nn.Module
    device: torch.device
    function: ForwardCandidate
    policy: CastPolicy
    is_sequence_first: bool = False  # whether the model takes [length, batch]
    head: nn.Module | None = None
    tensor_parallel_mesh: "DeviceMesh | None" = None

    def run(
        self,
        ids: Tensor,
        matmul_dtype: torch.dtype = torch.float32,
        observer: Observer | None = None,
        **options: object,
    ) -> object:
        """Return the model's raw output for [batch, length] `ids`."""
        ids = self._swap_axes(ids.to(self.device)).contiguous()
        with apply_precision(self.root, self.device, matmul_dtype, self.policy), observer or nullcontext():
            return self.function(ids, **options)

    def gather_logits(self, output: object) -> Tensor:
        """Return the [batch, length, vocabulary] logits in `output`, as a plain tensor on the input device."""
        logits, mesh = extract_logits(output), self.tensor_parallel_mesh
        weight = getattr(self.head, "weight", None)
        if mesh and weight is not None and type(logits) is Tensor and logits.shape[2] * mesh.size() == len(weight):
            shards = [torch.empty_like(logits) for _ in range(mesh.size())]  # each rank has a slice of the vocabulary
            torch.distributed.all_gather(shards, logits.contiguous(), mesh.get_group())
            logits = torch.cat(shards, dim=2)
        return self._swap_axes(gather_full_tensor(logits).to(self.device))  # a device map may end on another device

    @contextmanager
    def replace_head_input(self, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Pass the head's [batch, length, hidden] input through `replace`, while the head's weights are gathered."""

        def hook(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden = self._swap_axes(replace(self._swap_axes(gather_full_tensor(args[0]))))
            if is_distributed_tensor(args[0]):
                hidden = type(args[0]).from_local(hidden, args[0].device_mesh, run_check=False)
            return (hidden, *args[1:])

        assert self.head is not None
        with self.head.register_forward_pre_hook(hook):
            yield

    def replay_head(self, hidden: Tensor, placeholder_ids: Tensor) -> Tensor:
        """Return [rows, vocabulary] logits of [rows, hidden] states, substituted in a pass over `placeholder_ids`."""
        with self.replace_head_input(lambda real: hidden[None].to(real)):
            return self.gather_logits(self.run(placeholder_ids, hidden.dtype))[0]

    def _swap_axes(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(0, 1) if self.is_sequence_first else tensor
