"""The output head fused with the log-sum-exp over its vocabulary, so that the logits are never stored."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from geomkernels.backend import Backend, select_device, should_use_triton, validate_shape
from geomkernels.chunks import concatenate_chunks
from geomkernels.matmul import linear
from geomkernels.precision import force_float32_matmul

_CPU_BLOCK_ROWS = 512  # with _CPU_CHUNK_TOKENS, a tile of 2 MB that stays in cache
_CPU_CHUNK_TOKENS = 1024
_GPU_BLOCK_ELEMENTS = 2**24
_GPU_CHUNK_TOKENS = 2048
_MIN_TRITON_MULTIPLY_ADDS = 2**35  # about 1 ms in float32
_LOG2_E = math.log2(math.e)


def iter_vocabulary_blocks(weight: Tensor, origin: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block of rows of `weight - origin` in float32, with its slice of the vocabulary.

    A float32 copy of a whole large head would take gigabytes.

    Args:
        weight: [vocab_size, width].
        origin: float32 [width].
    """
    gpu_block_rows = 1024 * max(1, min(_GPU_BLOCK_ELEMENTS // weight.shape[1] // 1024, 16))
    block_rows = _CPU_BLOCK_ROWS if weight.is_cpu else gpu_block_rows
    for start in range(0, len(weight), block_rows):
        rows = slice(start, start + block_rows)
        yield rows, (weight[rows] - origin).float()


def head_logsumexp(hidden: Tensor, weight: Tensor, bias: Tensor, origin: Tensor, backend: Backend = "auto") -> Tensor:
    """Compute `logsumexp(hidden @ (weight - origin).T + bias, dim=1)`, with no host synchronization.

    Args:
        hidden: [tokens, width], of any float dtype.
        weight: [vocab_size, width], of any float dtype.
        bias: [vocab_size]. An entry of minus infinity excludes its row of `weight`.
        origin: float32 [width].
        backend: "triton" and "torch" force an implementation.

    Returns:
        float32 [tokens].

    Raises:
        ValueError: If the shapes do not match.
    """
    validate_shape("hidden", hidden, tokens=None, width=None)
    width = hidden.shape[1]
    validate_shape("weight", weight, vocab_size=None, width=width)
    validate_shape("bias", bias, vocab_size=len(weight))
    validate_shape("origin", origin, width=width)
    is_large = len(hidden) * weight.numel() >= _MIN_TRITON_MULTIPLY_ADDS
    signature = hidden.dtype, weight.dtype, width
    with force_float32_matmul(hidden.device):
        # The mean state is large in trained models. Its logits are added to the bias in float32,
        # so that only the small remainder is rounded for the tensor cores.
        mean = hidden.mean(0, dtype=torch.float32)
        if should_use_triton(backend, hidden.device, is_large, "geomkernels.head_logsumexp_triton", *signature):
            from geomkernels.head_logsumexp_triton import compute_logsumexp_with_triton

            with select_device(hidden.device) as capability:
                return compute_logsumexp_with_triton(hidden, mean, weight, bias, origin, capability)
        return _compute_logsumexp_with_torch(hidden, mean, weight, bias, origin)


def _compute_logsumexp_with_torch(hidden: Tensor, mean: Tensor, weight: Tensor, bias: Tensor, origin: Tensor) -> Tensor:
    # Base 2 throughout: on a CPU, PyTorch's exp2 is several times as fast as its exp.
    centred = (hidden - mean).float().mul_(_LOG2_E)
    chunks = centred.split(_CPU_CHUNK_TOKENS if hidden.is_cpu else _GPU_CHUNK_TOKENS)
    total = mean.new_full((len(hidden),), -math.inf)
    for rows, block in iter_vocabulary_blocks(weight, origin):
        block_bias = torch.addmv(bias[rows].float(), block, mean).mul_(_LOG2_E)
        partial_sums = (_compute_log2_sum_exp2(linear(chunk, block, block_bias)) for chunk in chunks)
        total = torch.logaddexp2(total, concatenate_chunks(partial_sums, len(hidden)))
    return total / _LOG2_E


def _compute_log2_sum_exp2(logits: Tensor) -> Tensor:
    maxima = logits.amax(1).clamp_min_(-1e30)
    return logits.sub_(maxima[:, None]).exp2_().sum(1).log2_() + maxima
