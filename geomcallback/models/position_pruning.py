"""Skips the end of the last layer at positions whose states are not needed. No later layer reads them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from geomcallback.models.operator_overrides import compute_split_attention

_MAX_PRUNED_QUERY_COUNT = 16  # more would need a large mask, which excludes a GPU's fast kernels


@dataclass(frozen=True)
class TracedCall:
    """A module's call whose input and output have the shape [batch, length, features]."""

    module: nn.Module
    input_shape: torch.Size
    output_shape: torch.Size
    has_single_input: bool


@dataclass(frozen=True)
class PruningPlan:
    """The modules that run on the output positions only. The default plan prunes nothing."""

    blocks: tuple[nn.Module, ...] = ()  # position-wise ones
    attention: nn.Module | None = None

    @contextmanager
    def apply(self, length: int, output_count: int) -> Iterator[None]:
        """Compute the last `output_count` of `length` positions, and return zeros for the others."""

        def slice_input(_: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
            return (args[0][:, length - output_count :].contiguous(),)

        def pad_output(_: nn.Module, __: object, output: Tensor) -> Tensor:
            return functional.pad(output, (0, 0, length - output_count, 0))

        with ExitStack() as hooks:
            for block in self.blocks if output_count < length else ():
                hooks.enter_context(block.register_forward_pre_hook(slice_input))
                hooks.enter_context(block.register_forward_hook(pad_output, prepend=True))
            if self.attention is not None and output_count <= _MAX_PRUNED_QUERY_COUNT:
                hooks.enter_context(_LastQueriesMode(output_count).activate_inside(self.attention))
            yield


def propose_pruning_plans(root: nn.Module, calls: Sequence[TracedCall], head: nn.Module) -> tuple[PruningPlan, ...]:
    """Return plans for the caller to verify, the one that prunes most first."""
    head_modules = set(head.modules())
    backbone = [call for call in calls if call.module not in head_modules]
    # The feed-forward block is the smallest module around the backbone's last up-projection.
    up_projections = [call.module for call in backbone if call.output_shape[2] > call.input_shape[2]]
    blocks = [call.module for call in backbone if call.input_shape == call.output_shape and call.has_single_input]
    block = next((block for block in blocks if up_projections and up_projections[-1] in set(block.modules())), None)
    if block is None:
        return ()
    # The last matrix before that block is the attention's output projection.
    block_modules = set(block.modules())
    earlier = backbone[: next(index for index, call in enumerate(backbone) if call.module in block_modules)]
    projections = [call.module for call in earlier if call.has_single_input and _has_matrix(call.module)]
    if not projections:
        return (PruningPlan((block,)),)
    attention = next(module for module in root.modules() if projections[-1] in module.children())
    return PruningPlan((projections[-1], block), attention), PruningPlan((block,))


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.ndim == 2 for weight in module.parameters(recurse=False))


class _LastQueriesMode(TorchFunctionMode):
    """Computes causal attention for the last `query_count` positions only."""

    def __init__(self, query_count: int) -> None:
        super().__init__()
        self._query_count = query_count

    @contextmanager
    def activate_inside(self, module: nn.Module) -> Iterator[None]:
        def activate(*_: object) -> None:
            stack.enter_context(self)

        with (
            ExitStack() as stack,  # a KeyboardInterrupt skips the hook that closes it
            module.register_forward_pre_hook(activate),
            module.register_forward_hook(lambda *_: stack.close(), always_call=True),
        ):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.scaled_dot_product_attention:
            return compute_split_attention(lambda length: length - self._query_count, True, *args, **kwargs or {})
        return func(*args, **kwargs or {})
