"""Matrix products with float32 accumulation, at the device's full rate.

On a CPU, PyTorch sends them to MKL, which reaches under half of oneDNN's rate on AMD's AVX-512 cores. But oneDNN
compiles and caches about 0.4 MiB of code for each shape, so it is given only a few shapes.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from geomkernels.compat import run_onednn_linear

_MIN_MULTIPLY_ADDS = 2**23  # fewer do not amortize oneDNN's call overhead
_MIN_ROW_COUNT = 32
_ROW_ALIGNMENT = 256
_OUTPUT_ALIGNMENT = 64


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` for inference: the result may have no gradient."""
    if not _should_use_onednn(input, weight, bias):
        return functional.linear(input, weight, bias)
    row_count = math.prod(input.shape[:-1])
    padded_count = min(1 << (row_count - 1).bit_length(), -(-row_count // _ROW_ALIGNMENT) * _ROW_ALIGNMENT)
    if row_count < _MIN_ROW_COUNT or 3 * padded_count > 4 * row_count:
        return functional.linear(input, weight, bias)
    matrix = input.flatten(0, -2)
    if padded_count > row_count:
        matrix = functional.pad(matrix, (0, 0, 0, padded_count - row_count))
    return run_onednn_linear(matrix, weight, bias)[:row_count].view(*input.shape[:-1], -1)


def rounded_linear(input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `linear` in float32, of `input` and `weight` rounded to the 16-bit `dtype`."""
    input, weight = input.to(dtype), weight.to(dtype)
    if not input.is_cuda:
        output = linear(input.float(), weight.float())
    elif torch.version.hip or weight.ndim != 2 or not _are_plain_tensors(input, weight):
        output = functional.linear(input, weight).float()  # these do not support `out_dtype`, so the sums are rounded
    else:
        rows = input.reshape(-1, input.shape[-1])
        output = torch.mm(rows, weight.T, out_dtype=torch.float32).view(*input.shape[:-1], len(weight))
    return output if bias is None else output + bias


def _are_plain_tensors(*tensors: Tensor) -> bool:
    return all(type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided for tensor in tensors)


def _should_use_onednn(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    tensors = (input, weight) if bias is None else (input, weight, bias)
    return (
        _has_avx512()
        and all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
        and input.numel() * len(weight) >= _MIN_MULTIPLY_ADDS
        and _are_plain_tensors(*tensors)
        and weight.ndim == 2
        and len(weight) % _OUTPUT_ALIGNMENT == 0
        and (weight.is_contiguous() or weight.T.is_contiguous())  # other layouts are hundreds of times as slow
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
        and bool(torch.backends.mkldnn.enabled)
    )


@cache
def _has_avx512() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
