"""Shared by both kernels: quantization of rows to float16, and the product of two blocks of such rows."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from geomkernels.backend import launch_kernel

COMPILE_OPTIONS: dict[str, int] = {"enable_fp_fusion": True}  # if unset, Triton warns that its default will change
BLOCK_K = tl.constexpr(64)
_MAX_BLOCK_ROWS = 256
_QUANTIZED_MAX_ABS = 1024.0  # far from float16's overflow, and small entries stay normal numbers
_QUANTIZE_BLOCKS = {"BLOCK_M": 2, "BLOCK_N": 1024}


@dataclass(frozen=True)
class QuantizedRows:
    """Row i represents `values[i] * scale`. Zero padding lets a block start at any row.

    Attributes:
        values: float16 [padded_rows, padded_width].
        scale: A float32 scalar on the device.
        row_sums: float32 [padded_rows]: the squared norm of each quantized row, or with a `direction`, the inner
            product of that vector and the row before quantization.
    """

    values: Tensor
    scale: Tensor
    row_sums: Tensor

    def get_kernel_argument(self, block_rows: int, use_tma: int) -> TensorDescriptor | Tensor:
        """Return a descriptor for TMA, else the tensor: devices before Hopper do not pipeline descriptor loads."""
        return TensorDescriptor.from_tensor(self.values, [block_rows, BLOCK_K.value]) if use_tma else self.values


@triton.jit(do_not_specialize=["row_count"])
def quantize_rows_kernel(  # type: ignore[no-untyped-def]
    matrix_ptr, origin_ptr, direction_ptr, scale_ptr, values_ptr, row_sums_ptr, row_count, width, stride_values,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Fill BLOCK_M rows of a `QuantizedRows` from the contiguous matrix [row_count, width]."""
    offsets_m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    scale = tl.load(scale_ptr)
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_n in range(0, width, BLOCK_N):
        offsets_n = start_n + tl.arange(0, BLOCK_N)[None, :]
        mask = (offsets_m[:, None] < row_count) & (offsets_n < width)
        block = tl.load(matrix_ptr + offsets_m[:, None] * width + offsets_n, mask, 0.0).to(tl.float32)
        if origin_ptr is not None:
            block = tl.where(mask, block - tl.load(origin_ptr + offsets_n, offsets_n < width), 0.0)
        quantized = (block * (1 / scale)).to(tl.float16)
        tl.store(values_ptr + offsets_m[:, None] * stride_values + offsets_n, quantized, offsets_n < stride_values)
        if direction_ptr is None:
            dequantized = quantized.to(tl.float32) * scale
            accumulator += dequantized * dequantized
        else:
            accumulator += block * tl.load(direction_ptr + offsets_n, offsets_n < width, 0.0)
    tl.store(row_sums_ptr + offsets_m, tl.sum(accumulator, 1))


def quantize_rows_to_fp16(
    matrix: Tensor, max_abs: Tensor, origin: Tensor | None = None, direction: Tensor | None = None
) -> QuantizedRows:
    """Quantize `matrix - origin`.

    Args:
        matrix: [rows, width], of any float dtype.
        max_abs: A float32 scalar on the device that bounds the entries of `matrix - origin`.
        origin: float32 [width], contiguous.
        direction: float32 [width], contiguous; see `QuantizedRows.row_sums`.
    """
    row_count, width = matrix.shape
    program_count = triton.cdiv(row_count + _MAX_BLOCK_ROWS, _QUANTIZE_BLOCKS["BLOCK_M"])
    padded_rows, padded_width = program_count * _QUANTIZE_BLOCKS["BLOCK_M"], width + -width % BLOCK_K.value
    rows = QuantizedRows(
        values=matrix.new_empty(padded_rows, padded_width, dtype=torch.float16),
        scale=(max_abs / _QUANTIZED_MAX_ABS).clamp_min_(1e-30),
        row_sums=matrix.new_empty(padded_rows, dtype=torch.float32),
    )
    launch_kernel(
        quantize_rows_kernel, (program_count,), matrix.contiguous(), origin, direction, rows.scale, rows.values,
        rows.row_sums, row_count, width, padded_width, **_QUANTIZE_BLOCKS, **COMPILE_OPTIONS,
    )  # fmt: skip
    return rows


@triton.jit
def multiply_blocks(  # type: ignore[no-untyped-def]
    left, right, start_m, start_n, stride_row, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, USE_TMA: tl.constexpr
):
    """Return the unscaled inner products [BLOCK_M, BLOCK_N] of `left`'s rows from start_m and `right`'s from start_n.

    `left` and `right` come from `QuantizedRows.get_kernel_argument`: each is a descriptor or a pointer.
    """
    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start_k in range(0, stride_row, BLOCK_K):
        left_block = _load_block(left, start_m, start_k, stride_row, BLOCK_M, USE_TMA)
        right_block = _load_block(right, start_n, start_k, stride_row, BLOCK_N, USE_TMA)
        accumulator = tl.dot(left_block, right_block.T, accumulator)
    return accumulator


@triton.jit
def _load_block(  # type: ignore[no-untyped-def]
    matrix, start_row, start_k, stride_row, BLOCK_ROWS: tl.constexpr, USE_TMA: tl.constexpr
):
    if USE_TMA:
        return matrix.load([start_row, start_k])
    else:
        offsets = tl.arange(0, BLOCK_ROWS)[:, None] * stride_row + tl.arange(0, BLOCK_K)[None, :]
        return tl.load(matrix + start_row.to(tl.int64) * stride_row + start_k + offsets)
