"""Reads attention logits from a model's own attention calls, with no table of architectures.

An attention logit is an input of the attention softmax: after the scale, soft cap, bias and mask.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CPU_CHUNK_ELEMENTS = 2**19  # logits held at once: 2 MB stays in cache
_GPU_CHUNK_ELEMENTS = 2**24
_MIN_SHIFTED_LOGIT = -60.0  # relative to the row's maximum; its exponential is negligible but not subnormal
_MATRIX_PRODUCTS = {"matmul", "__matmul__", "bmm", "baddbmm", "einsum", "linear", "addmm", "mm"}


class AttentionObserver(TorchFunctionMode):
    """Records the largest logit and the mean entropy of each attention call, and changes no result.

    Enter it inside any mode that splits or replaces attention calls.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Tensor] = []
        # Eager attention is a softmax that has the size of the last product of two activations.
        # A mixture-of-experts router's softmax has the shape of a later product with a weight matrix.
        self._product_size = 0
        self._weight_product_shape: torch.Size | None = None
        self._unshifted_statistics: Tensor | None = None

    def get_statistics(self, device: torch.device) -> Tensor:
        """Return [call_count, 2] on `device`: each call's largest logit, and its mean entropy in nats."""
        if not self._calls:
            return torch.empty(0, 2, dtype=torch.float32, device=device)
        return torch.stack([call.to(device) for call in self._calls])

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._product_size and name in ("softmax", "max", "amax"):
            self._observe_row_reduction(name == "softmax", *args, **kwargs)
        result = func(*args, **kwargs)
        if name in _FUSED_ATTENTION:
            self._calls.append(_reduce_logits(_FUSED_ATTENTION[name](*args, **kwargs)))
            self._product_size = 0
        elif name in _MATRIX_PRODUCTS and _has_no_weight([*args, *kwargs.values()]):
            self._product_size, self._weight_product_shape = _get_local(result).numel(), None
            self._unshifted_statistics = None
        elif name in _MATRIX_PRODUCTS:
            self._weight_product_shape = result.shape
        return result

    def _observe_row_reduction(
        self, is_softmax: bool, input: Tensor, dim: object = None, *_: object, **__: object
    ) -> None:
        if input.shape == self._weight_product_shape:
            return
        logits = _get_local(input)
        if not isinstance(dim, int) or logits.ndim < 3 or not logits.is_floating_point():
            return
        logits = logits.movedim(dim, -1)
        # Attention sinks append columns that are no product of a query and a key.
        key_count, remainder = divmod(self._product_size, logits.shape[:-1].numel())
        if remainder or not logits.shape[-1] / 2 <= key_count <= logits.shape[-1]:
            return
        statistics = self._unshifted_statistics
        if statistics is None:
            statistics = _reduce_logits(_iter_eager_logits(logits[..., :key_count]))
        if is_softmax:
            self._calls.append(statistics)
            self._product_size, self._unshifted_statistics = 0, None
        else:  # the model is about to subtract each row's maximum, after which the softmax no longer shows it
            self._unshifted_statistics = statistics


def _has_no_weight(arguments: Sequence[object]) -> bool:
    flat = [item for value in arguments for item in (value if isinstance(value, (list, tuple)) else [value])]
    factors = [item for item in flat if isinstance(item, Tensor)][-2:]
    return all(factor.ndim >= 3 and not isinstance(factor, nn.Parameter) for factor in factors)


def _get_local(tensor: Tensor) -> Tensor:
    """Return this process's heads of a tensor-parallel tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def compute_softmax_entropy(shifted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exp and the softmax entropy of each row of `shifted`, whose maximum is 0. Overwrites it."""
    weights = shifted.clamp_min_(_MIN_SHIFTED_LOGIT).exp()
    total = weights.sum(-1)
    log_total = total.log()
    return log_total, log_total - shifted.mul_(weights).sum(-1) / total


def _reduce_logits(chunks: Iterable[Tensor]) -> Tensor:
    """Return the largest logit and the mean row entropy of float32 `chunks` [..., keys], which are overwritten."""
    maxima, entropies = [], []
    for logits in chunks:
        maximum = logits.amax(-1, keepdim=True)
        # A fully masked row has the maximum -inf, and would give NaN.
        shifted = logits.sub_(maximum.clamp_min(torch.finfo(torch.float32).min))
        entropies.append(compute_softmax_entropy(shifted)[1].flatten())
        maxima.append(maximum.flatten())
    return torch.stack([torch.cat(maxima).max(), torch.cat(entropies).mean()])


def _iter_query_ranges(query: Tensor, key_count: int) -> Iterator[slice]:
    """Split the rows of `query` [..., queries, features] so that each range has a bounded number of logits."""
    limit = _CPU_CHUNK_ELEMENTS if query.is_cpu else _GPU_CHUNK_ELEMENTS
    query_count, step = query.shape[-2], max(1, limit // (query.shape[:-2].numel() * key_count))
    for start in range(0, query_count, step):
        yield slice(start, min(start + step, query_count))


def _iter_eager_logits(logits: Tensor) -> Iterator[Tensor]:
    for rows in _iter_query_ranges(logits, logits.shape[-1]):
        yield logits[..., rows, :].to(torch.float32, copy=True)


def _iter_scaled_products(
    query: Tensor, key: Tensor, scale: float | None, is_causal: bool = False
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each range of queries with its scaled products. With `is_causal`, keys after the range are omitted."""
    query, key = _get_local(query).float(), _get_local(key).float()
    if key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    query, key = query * (query.shape[-1] ** -0.5 if scale is None else scale), key.contiguous()
    for rows in _iter_query_ranges(query, key.shape[-2]):
        yield rows, query[..., rows, :] @ key[..., : rows.stop if is_causal else None, :].mT


def _iter_sdpa_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Iterator[Tensor]:
    """Takes the arguments of `scaled_dot_product_attention`."""
    for rows, logits in _iter_scaled_products(query, key, scale, is_causal):
        if is_causal:
            diagonal = logits[..., rows.start :]
            diagonal.masked_fill_(diagonal.new_ones(diagonal.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
        if attn_mask is not None:
            mask = _get_local(attn_mask)
            mask = mask.expand(*mask.shape[:-2], query.shape[-2], key.shape[-2])[..., rows, : logits.shape[-1]]
            logits = logits.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else logits.add_(mask)
        yield logits


def _iter_flex_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    *_: object,
) -> Iterator[Tensor]:
    """Takes the arguments of the operator behind `flex_attention`, whose `block_mask` ends with its `mask_mod`."""
    from torch.nn.attention.flex_attention import create_mask  # imports the compiler, which takes seconds

    def modify_products(start: int, products: Tensor) -> Tensor:
        def compute_logit(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            index = batch, head, row + start, column
            return torch.where(block_mask[-1](*index), score_mod(products[batch, head, row, column], *index), -math.inf)

        # `create_mask` evaluates a function of the four indices exactly as `flex_attention` does.
        batch_size, head_count, row_count, key_count = products.shape
        return create_mask(compute_logit, batch_size, head_count, row_count, key_count, products.device).float()

    for rows, products in _iter_scaled_products(query, key, scale):
        yield modify_products(rows.start, products)


def _iter_multi_head_logits(*args: object, **kwargs: object) -> Iterator[Tensor]:
    """Takes the arguments of `multi_head_attention_forward`, whose inner calls no mode sees."""
    call = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    call.apply_defaults()
    arguments, head_count = call.arguments, call.arguments["num_heads"]

    def project(index: int, name: str) -> Tensor:
        packed, bias = arguments["in_proj_weight"], arguments["in_proj_bias"]
        weight = arguments[f"{name[0]}_proj_weight"] if packed is None else packed.chunk(3)[index]
        projected = functional.linear(arguments[name], weight, None if bias is None else bias.chunk(3)[index])
        return projected.reshape(len(projected), -1, head_count, len(weight) // head_count).permute(1, 2, 0, 3)

    query, key = project(0, "query"), project(1, "key")
    key_count, bias = key.shape[2], query.new_zeros(1, 1)
    attention_mask, padding_mask = arguments["attn_mask"], arguments["key_padding_mask"]
    if attention_mask is not None and attention_mask.ndim == 3:
        attention_mask = attention_mask.reshape(*query.shape[:3], key_count)
    for mask in (attention_mask, None if padding_mask is None else padding_mask.reshape(-1, 1, 1, key_count)):
        if mask is not None:  # here True masks a position, unlike in `scaled_dot_product_attention`
            bias = bias + (torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask)
    return _iter_sdpa_logits(query, key, key, bias, is_causal=arguments["is_causal"])


_FUSED_ATTENTION: dict[str, Callable[..., Iterator[Tensor]]] = {
    "scaled_dot_product_attention": _iter_sdpa_logits,
    "flex_attention": _iter_flex_logits,
    "multi_head_attention_forward": _iter_multi_head_logits,
}
