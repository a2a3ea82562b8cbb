import re

from tests.kernels.backends import needs_triton, run_python

FP16_TO_FP32_PATTERN = r"\S*f32\.f16\.f16"
TARGETS = {  # with the shared memory that a block may have, from NVIDIA's CUDA programming guide
    "sm_80": ("mma.sync" + FP16_TO_FP32_PATTERN, 163),
    "sm_86": ("mma.sync" + FP16_TO_FP32_PATTERN, 99),
    "sm_90": ("wgmma" + FP16_TO_FP32_PATTERN, 227),
    "sm_100": ("tcgen05", 227),  # its name holds no types
    "sm_120": ("mma.sync" + FP16_TO_FP32_PATTERN, 99),
}


@needs_triton
def test_kernels_compile_to_tensor_cores_without_spills():
    table = run_python("-W", "error::UserWarning", "-m", "geomkernels.compiled")
    for kernel in ("pair_scan", "head_logsumexp"):
        for target, (instruction, kibibytes) in TARGETS.items():
            match = re.search(
                rf"{kernel}_kernel {target}: .*'{instruction}.*spilled_bytes=0, shared_bytes=(\d+)", table
            )
            # With fewer than two pairs of blocks in shared memory, the loads are not pipelined.
            assert match and 64 * 1024 <= int(match[1]) <= kibibytes * 1024, table


@needs_triton
def test_launch_examples_compile_the_variants_that_real_inputs_need():
    """Otherwise the first real launch would compile on the training thread."""
    program = """
import torch
from triton.runtime import driver
from geomkernels import compiled, head_logsumexp, head_logsumexp_triton, pair_scan_triton, scan_pairs
from geomkernels.backend import compile_kernels

driver.set_active(compiled._OfflineDriver(90))
examples = compile_kernels(pair_scan_triton.launch_example, 90, 769)
examples += compile_kernels(head_logsumexp_triton.launch_example, 90, torch.float32, torch.float32, 768)
ones, weight = torch.ones(2), torch.ones(1001, 768)
real = compile_kernels(scan_pairs, torch.zeros(2, 2048, 769), [2048, 1999], ones, ones, 65472, "triton")
real += compile_kernels(head_logsumexp, torch.ones(512, 768), weight, weight[:, 0], weight.mean(0), "triton")
assert len(real) == 5 and [kernel.hash for kernel in real] == [kernel.hash for kernel in examples]
"""
    run_python("-c", program)
