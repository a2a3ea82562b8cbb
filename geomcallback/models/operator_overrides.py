"""Replacements for operators and modules: faster ones that are equal up to rounding, and unrounded ones."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_KEY_BLOCK_SIZE = 512  # of PyTorch's attention kernel for CPUs


def find_forward_override(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return the function that replaces `module.forward` in a probe, if there is one."""
    library, class_name = type(module).__module__.partition(".")[0], type(module).__name__
    if library == "transformers" and class_name in ("NewGELUActivation", "FastGELUActivation"):
        return lambda input: functional.gelu(input, approximate="tanh")  # one operator for eight
    # These layers round their inputs to 8 bits, and rounding noise raises the measured dimension.
    if library == "torchao" and class_name in ("Float8Linear", "MXLinear"):
        return partial(nn.Linear.forward, module)  # type: ignore[arg-type]
    if library == "bitsandbytes" and class_name == "Linear8bitLt" and module.weight.dtype == torch.int8:
        return partial(_apply_int8_weights, module)
    return None


def _apply_int8_weights(layer: Any, input: Tensor) -> Tensor:
    row_scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
    return functional.linear(input, layer.weight.data * (row_scales[:, None] / 127), layer.bias)


def dequantize_weight(weight: Tensor) -> Tensor:
    """Return a plain tensor for a torchao tensor, whose own `linear` may round its input. Others pass through."""
    if not type(weight).__module__.startswith("torchao."):
        return weight
    if hasattr(weight, "to_original_precision"):  # what FSDP2's float8 all-gather leaves
        return weight.to_original_precision()
    return weight if type(weight).dequantize is Tensor.dequantize else weight.dequantize()


def _compute_gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Uses 1 + tanh(x) = 2 sigmoid(2x), as sigmoid is much faster than tanh on a CPU."""
    if approximate != "tanh" or input.dtype != torch.float32:
        return functional.gelu(input, approximate=approximate)
    slope = 2 * math.sqrt(2 / math.pi)
    return (
        torch.addcmul(input.new_tensor(slope), input, input, value=0.044715 * slope).mul_(input).sigmoid_().mul_(input)
    )


def compute_split_attention(
    get_split_index: Callable[[int], int],
    skip_early_queries: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: object,
) -> Tensor:
    """Compute causal attention in two calls, for the queries before and from `get_split_index(length)`.

    With `skip_early_queries`, the output of the first part is zero.
    """
    attend: Callable[..., Tensor] = functional.scaled_dot_product_attention
    length = query.shape[-2]
    split = get_split_index(length)
    if not (split > 0 and is_causal and attn_mask is None and query.ndim == 4 and key.shape[-2] == length):
        return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)
    mask = query.new_full((length - split, length), -math.inf).triu_(split + 1) if split < length - 1 else None
    # The result keeps the kernel's memory layout, positions before heads, because models call `view` on it.
    late = attend(query[..., split:, :], key, value, mask, dropout_p, **options).transpose(1, 2)
    if skip_early_queries:
        return functional.pad(late, (0, 0, 0, 0, split, 0)).transpose(1, 2)
    early = attend(query[..., :split, :], key[..., :split, :], value[..., :split, :], None, dropout_p, True, **options)
    return torch.cat([early.transpose(1, 2), late], dim=1).transpose(1, 2)


def _get_cpu_split_index(length: int) -> int:
    """The CPU kernel computes a whole block of keys, masked or not. Early queries need only the early keys."""
    return length // 2 if _KEY_BLOCK_SIZE // 2 < length <= _KEY_BLOCK_SIZE else 0


def _compute_ungrouped_attention(query: Tensor, key: Tensor, value: Tensor, *args: object, **options: object) -> Tensor:
    """CUDA's only fused float32 kernel takes no grouped heads, and the unfused one stores all attention scores."""
    attend: Callable[..., Tensor] = functional.scaled_dot_product_attention
    if options.pop("enable_gqa", False):
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], dim=-3) for x in (key, value))
    return attend(query, key, value, *args, **options)


OPERATOR_OVERRIDES: dict[str, dict[str, Callable[..., Tensor]]] = {  # by device type and operator name
    "cpu": {
        "gelu": _compute_gelu,
        "scaled_dot_product_attention": partial(compute_split_attention, _get_cpu_split_index, False),
    },
    "cuda": {"scaled_dot_product_attention": _compute_ungrouped_attention},
}
