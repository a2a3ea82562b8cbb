"""Compiles the kernels for GPUs that need not be present, and reports their resource usage.

`python -m geomkernels.compiled` prints the table. It replaces Triton's driver, so run it in its own process.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import CompiledKernel
from triton.runtime import driver

from geomkernels import head_logsumexp_triton, pair_scan_triton
from geomkernels.backend import compile_kernels

CAPABILITIES = (80, 86, 90, 100, 120)
_HIDDEN_SIZE = 768


@dataclass(frozen=True)
class ResourceUsage:
    tensor_core_instruction: str | None
    register_count: int
    spilled_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class _OfflineDriver:
    """The part of a Triton driver that compilation uses. Triton caches kernels by device index."""

    capability: int

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def iter_resource_usage(capability: int) -> Iterator[tuple[str, ResourceUsage]]:
    """Compile the kernels exactly as a probe does on a device of `capability`, and yield their names and usage."""
    driver.set_active(_OfflineDriver(capability))
    kernels = compile_kernels(pair_scan_triton.launch_example, capability, _HIDDEN_SIZE + 1)
    kernels += compile_kernels(
        head_logsumexp_triton.launch_example, capability, torch.float32, torch.float32, _HIDDEN_SIZE
    )
    for name, kernel in {kernel.name: kernel for kernel in kernels}.items():
        yield name, _read_resource_usage(kernel, capability)


def _read_resource_usage(kernel: CompiledKernel, capability: int) -> ResourceUsage:
    ptx = kernel.asm["ptx"]
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "kernel.ptx").write_text(ptx)
        target = re.findall(r"\.target (\w+)", ptx)[0]
        command = [get_ptxas(capability).path, "-v", f"--gpu-name={target}", "kernel.ptx"]
        log = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stderr
    instructions = re.findall(r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.]+", ptx)
    return ResourceUsage(
        tensor_core_instruction=instructions[0] if instructions else None,
        register_count=int(re.findall(r"Used (\d+) registers", log)[0]),
        spilled_bytes=int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        shared_bytes=kernel.metadata.shared,
    )


if __name__ == "__main__":
    for target_capability in CAPABILITIES:
        for kernel_name, usage in iter_resource_usage(target_capability):
            print(f"{kernel_name} sm_{target_capability}: {usage}")
