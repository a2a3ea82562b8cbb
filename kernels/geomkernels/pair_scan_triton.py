"""The pair scan on tensor cores: one launch for all documents."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomkernels.backend import launch_kernel
from geomkernels.pair_scan_torch import BIN_COUNT, EDGE_COUNT, PairBins
from geomkernels.tiles_triton import COMPILE_OPTIONS, multiply_blocks, quantize_rows_to_fp16


def _get_config(capability: int) -> dict[str, int]:
    """GROUP_M row blocks run together to share the L2 cache. HISTOGRAM_COUNT copies reduce atomic contention."""
    blocks = {"BIN_COUNT": BIN_COUNT, "BLOCK": 128, "GROUP_M": 16, "HISTOGRAM_COUNT": 32, "USE_TMA": capability >= 90}
    # With 128 registers, two programs share a multiprocessor, and one counts while the other multiplies.
    register_limit = {"maxnreg": 128} if capability == 90 else {}
    return blocks | COMPILE_OPTIONS | {"num_warps": 8, "num_stages": 3} | register_limit


@triton.jit(do_not_specialize=["max_point_count", "capacity"])
def pair_scan_kernel(  # type: ignore[no-untyped-def]
    points, scale_ptr, norms_ptr, parameters_ptr, counts_ptr, listed_ptr, flat_indices_ptr,
    max_point_count, stride_row, capacity,
    BIN_COUNT: tl.constexpr, BLOCK: tl.constexpr, GROUP_M: tl.constexpr, HISTOGRAM_COUNT: tl.constexpr,
    USE_TMA: tl.constexpr,
):  # fmt: skip
    """Scan one BLOCK x BLOCK tile of one document's distance matrix. The grid is (tiles, documents).

    points: quantized [documents * max_point_count, stride_row], with their squared norms at norms_ptr.
    parameters_ptr: int32 [documents, 3]: each document's point count, and its bins' base and shift.
    counts_ptr: int64 [documents, HISTOGRAM_COUNT + 1, BIN_COUNT], zeroed. The last row holds the list's cursor.
    listed_ptr, flat_indices_ptr: float32 and int64 [documents, capacity].
    """
    pid, document = tl.program_id(0), tl.program_id(1)
    block_count = tl.cdiv(max_point_count, BLOCK)
    start_m = (pid // (GROUP_M * block_count) * GROUP_M + pid % GROUP_M) * BLOCK
    start_n = pid // GROUP_M % block_count * BLOCK
    point_count = tl.load(parameters_ptr + 3 * document)
    if (start_m <= start_n) & (start_n < point_count):
        first_row = document * max_point_count
        products = multiply_blocks(
            points, points, first_row + start_m, first_row + start_n, stride_row, BLOCK, BLOCK, USE_TMA
        )
        base, shift = tl.load(parameters_ptr + 3 * document + 1), tl.load(parameters_ptr + 3 * document + 2)
        scale = tl.load(scale_ptr)
        norms_ptr += first_row
        counts_ptr += document * (HISTOGRAM_COUNT + 1) * BIN_COUNT
        offsets_m, quarter_offsets = start_m + tl.arange(0, BLOCK), tl.arange(0, BLOCK // 4)
        histogram = tl.zeros((BIN_COUNT,), tl.int32)
        # A whole tile of distances and its bin indices need every register, and some Triton versions spill.
        left, right = _split_columns(products * (2 * scale * scale))
        quarters = _split_columns(left) + _split_columns(right)
        for quarter in tl.static_range(4):
            quarter_start = start_n + quarter * (BLOCK // 4)
            offsets_n = (quarter_start + quarter_offsets)[None, :]
            squared = tl.load(norms_ptr + offsets_m)[:, None] + (tl.load(norms_ptr + offsets_n) - quarters[quarter])
            is_pair = (offsets_m[:, None] < offsets_n) & (offsets_n < point_count)
            bits = tl.where(is_pair, tl.maximum(squared, 0.0), float("inf")).to(tl.int32, bitcast=True)
            close_counts = tl.sum((bits < base).to(tl.int32), axis=1)
            bin_indices = tl.minimum(tl.maximum((bits - base) >> shift, -1), BIN_COUNT - 2) + 1
            histogram += tl.histogram(tl.ravel(bin_indices), BIN_COUNT)

            # Close pairs are rare. Storing one from each row in each iteration keeps whole tiles of addresses
            # out of the registers, and most tiles need at most one iteration.
            iteration_count = tl.max(close_counts)
            if iteration_count > 0:
                cursor_ptr = counts_ptr + HISTOGRAM_COUNT * BIN_COUNT + tl.zeros_like(offsets_m)
                slots = tl.atomic_add(cursor_ptr, close_counts.to(tl.int64), mask=close_counts > 0, sem="relaxed")
                for iteration in range(0, iteration_count):
                    min_bits, column = tl.min(bits, axis=1, return_indices=True)
                    mask = (iteration < close_counts) & (slots + iteration < capacity)
                    offsets = document.to(tl.int64) * capacity + slots + iteration
                    flat_indices = offsets_m.to(tl.int64) * max_point_count + (quarter_start + column)
                    tl.store(flat_indices_ptr + offsets, flat_indices, mask=mask)
                    tl.store(listed_ptr + offsets, min_bits.to(tl.float32, bitcast=True), mask=mask)
                    bits = tl.where(quarter_offsets[None, :] == column[:, None], base, bits)
        histogram_ptr = counts_ptr + pid % HISTOGRAM_COUNT * BIN_COUNT + tl.arange(0, BIN_COUNT)
        tl.atomic_add(histogram_ptr, histogram.to(tl.int64), mask=histogram > 0, sem="relaxed")


@triton.jit
def _split_columns(tile):  # type: ignore[no-untyped-def]
    """Return the left and right halves of `tile`."""
    return tl.split(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)).permute(0, 2, 1))


def scan_with_triton(
    points: Tensor, lengths: Tensor, bins: PairBins, capacity: int, capability: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Scan `points`, with the arguments and results of `pair_scan_torch.scan_by_sorting`."""
    config, (document_count, max_point_count, _) = _get_config(capability), points.shape
    quantized = quantize_rows_to_fp16(points.flatten(0, 1), points.new_ones(()))
    counts = points.new_zeros(document_count, config["HISTOGRAM_COUNT"] + 1, BIN_COUNT, dtype=torch.int64)
    listed = points.new_full((document_count, capacity), math.inf)
    flat_indices = counts.new_zeros(document_count, capacity)
    block_count = triton.cdiv(max_point_count, config["BLOCK"])
    grid = (block_count + -block_count % config["GROUP_M"]) * block_count, document_count
    launch_kernel(
        pair_scan_kernel, grid, quantized.get_kernel_argument(config["BLOCK"], config["USE_TMA"]), quantized.scale,
        quantized.row_sums, torch.stack([lengths, bins.base, bins.shift], dim=1), counts, listed, flat_indices,
        max_point_count, quantized.values.stride(0), capacity, **config,
    )  # fmt: skip
    return counts[:, :-1, :EDGE_COUNT].sum(1).cumsum(1), listed, flat_indices


def launch_example(capability: int, width: int) -> None:
    """Launch the kernels on minimal CPU tensors, so that `compile_kernels` compiles them for this signature."""
    points = torch.zeros(1, 1, width, dtype=torch.float32, device="cpu")
    zeros = points.new_zeros(1, dtype=torch.int32)
    scan_with_triton(points, zeros, PairBins(zeros, zeros, points[0]), 1, capability)
