"""The fused head and log-sum-exp on tensor cores."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from geomkernels.backend import launch_kernel
from geomkernels.tiles_triton import COMPILE_OPTIONS, multiply_blocks, quantize_rows_to_fp16

_MAX_QUANTIZED_ELEMENTS = 2**26  # of the weight, held in float16 at once
_MAX_PARTIAL_SUMS = 2**23
_INTERPRETER_PROGRAM_COUNT = 3
_LOG2_E = tl.constexpr(math.log2(math.e))


def _get_config(capability: int) -> dict[str, int]:
    """GROUP_M token blocks run together to share the L2 cache. Only Hopper has shared memory for the wide block."""
    is_hopper = capability == 90
    blocks = {"BLOCK_M": 128, "BLOCK_V": 256 if is_hopper else 128, "GROUP_M": 16, "USE_TMA": capability >= 90}
    return blocks | COMPILE_OPTIONS | {"num_warps": 8, "num_stages": 4 if is_hopper else 3}


@triton.jit(do_not_specialize=["token_count", "vocab_size"])
def head_logsumexp_kernel(  # type: ignore[no-untyped-def]
    hidden, weight, scale_ptr, bias_ptr, partial_sums_ptr, token_count, vocab_size, stride_row,
    BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr, GROUP_M: tl.constexpr, USE_TMA: tl.constexpr,
):  # fmt: skip
    """Write each vocabulary block's log-sum-exp to partial_sums [vocab_block_count, token_count].

    The logits are `scale * hidden @ weight.T + bias`, for quantized hidden [token_count, stride_row] and
    weight [vocab_size, stride_row].
    """
    token_block_count, vocab_block_count = tl.cdiv(token_count, BLOCK_M), tl.cdiv(vocab_size, BLOCK_V)
    group_tile_count = GROUP_M * vocab_block_count
    log2_scale = tl.load(scale_ptr) * _LOG2_E  # base 2 saves a multiplication for each logit
    # Programs are persistent, so that the next tile loads while this one is reduced.
    for tile_id in tl.range(tl.program_id(0), token_block_count * vocab_block_count, tl.num_programs(0), flatten=True):
        first_pid_m, index_in_group = tile_id // group_tile_count * GROUP_M, tile_id % group_tile_count
        group_size = tl.minimum(token_block_count - first_pid_m, GROUP_M)
        start_m, pid_v = (first_pid_m + index_in_group % group_size) * BLOCK_M, index_in_group // group_size
        products = multiply_blocks(hidden, weight, start_m, pid_v * BLOCK_V, stride_row, BLOCK_M, BLOCK_V, USE_TMA)
        offsets_m, offsets_v = start_m + tl.arange(0, BLOCK_M), pid_v * BLOCK_V + tl.arange(0, BLOCK_V)
        bias = tl.load(bias_ptr + offsets_v, offsets_v < vocab_size, -float("inf")) * _LOG2_E
        logits = products * log2_scale + bias[None, :]
        maxima = tl.maximum(tl.max(logits, axis=1), -1e30)
        logsumexp = (maxima + tl.log2(tl.sum(tl.exp2(logits - maxima[:, None]), axis=1))) / _LOG2_E
        tl.store(partial_sums_ptr + pid_v * token_count + offsets_m, logsumexp, offsets_m < token_count)


def compute_logsumexp_with_triton(
    hidden: Tensor, mean: Tensor, weight: Tensor, bias: Tensor, origin: Tensor, capability: int
) -> Tensor:
    """Implement `head_logsumexp`. `mean` is the float32 mean of `hidden`'s rows."""
    config, token_count, device = _get_config(capability), len(hidden), hidden.device
    hidden_max_abs, weight_max_abs, origin_max_abs = (
        torch.linalg.vector_norm(tensor, math.inf).float() for tensor in (hidden, weight, origin)
    )
    tokens = quantize_rows_to_fp16(hidden, 2 * hidden_max_abs, mean, mean)
    program_count = (
        torch.cuda.get_device_properties(device).multi_processor_count if hidden.is_cuda else _INTERPRETER_PROGRAM_COUNT
    )
    max_block_count = min(
        _MAX_QUANTIZED_ELEMENTS // weight.shape[1] // config["BLOCK_V"], _MAX_PARTIAL_SUMS // token_count
    )
    chunk_rows = config["BLOCK_V"] * max(1, max_block_count)
    total = mean.new_full((token_count,), -math.inf)
    for weight_chunk, bias_chunk in zip(weight.split(chunk_rows), bias.split(chunk_rows), strict=True):
        vocab_size = len(weight_chunk)
        vocabulary = quantize_rows_to_fp16(weight_chunk, weight_max_abs + origin_max_abs, origin.contiguous(), mean)
        partial_sums = mean.new_empty(triton.cdiv(vocab_size, config["BLOCK_V"]), token_count)
        launch_kernel(
            head_logsumexp_kernel, (program_count,), tokens.get_kernel_argument(config["BLOCK_M"], config["USE_TMA"]),
            vocabulary.get_kernel_argument(config["BLOCK_V"], config["USE_TMA"]), tokens.scale * vocabulary.scale,
            vocabulary.row_sums[:vocab_size].add_(bias_chunk), partial_sums, token_count, vocab_size,
            vocabulary.values.stride(0), **config,
        )  # fmt: skip
        total = torch.logaddexp(total, partial_sums.logsumexp(0))
    return total


def launch_example(capability: int, hidden_dtype: torch.dtype, weight_dtype: torch.dtype, width: int) -> None:
    """Launch the kernels on minimal CPU tensors, so that `compile_kernels` compiles them for this signature."""
    zeros = torch.zeros(1, width, dtype=torch.float32, device="cpu")
    compute_logsumexp_with_triton(
        zeros.to(hidden_dtype), zeros[0], zeros.to(weight_dtype), zeros[:, 0], zeros[0], capability
    )
