"""The private interfaces of PyTorch and Triton that this package uses. tests/kernels covers each one."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel


def get_fp32_precision(backend: str, operation: str) -> str:
    """Return one `fp32_precision` flag, or the value that it inherits."""
    return torch._C._get_fp32_precision_getter(backend, operation)


def set_fp32_precision(backend: str, operation: str, precision: str) -> None:
    """Set one `fp32_precision` flag. The public `torch.backends.mkldnn.fp32_precision` sets its parent instead."""
    torch._C._set_fp32_precision_setter(backend, operation, precision)


def run_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` in oneDNN. No public function sends float32 tensors there without a copy."""
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def build_launcher(kernel: "CompiledKernel") -> None:
    """Put `kernel`'s host-side launcher in Triton's cache. `warmup` leaves that C compilation to the first launch."""
    from triton.runtime import driver

    driver.active.launcher_cls(kernel.src, kernel.metadata)
