"""Floating-point precision of matrix products and of results."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from geomkernels.compat import get_fp32_precision, set_fp32_precision

# Each flag inherits from earlier ones while its own value is "none".
_MATMUL_FLAGS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"), ("cuda", "matmul"), ("mkldnn", "matmul"))
_OTHER_FLAGS = (("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "conv"), ("mkldnn", "rnn"))


@contextmanager
def force_float32_matmul(device: torch.device) -> Iterator[None]:
    """Disable autocast on `device`, and TF32, bfloat16 and float16 arithmetic inside float32 operations.

    Every global flag gets its stored value back, so a flag that inherited its value still inherits afterwards.
    """
    with ExitStack() as restore:
        for flag in _MATMUL_FLAGS:  # a getter returns the stored value only once the flag's parents are "none"
            restore.callback(set_fp32_precision, *flag, get_fp32_precision(*flag))
            set_fp32_precision(*flag, "none")
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        set_fp32_precision("generic", "all", "ieee")
        for flag in _OTHER_FLAGS:  # cuDNN's default state cannot be written back, so only overrides are changed
            if (precision := get_fp32_precision(*flag)) != "ieee":
                restore.callback(set_fp32_precision, *flag, precision)
                set_fp32_precision(*flag, "ieee")
        cublas = torch.backends.cuda.matmul
        restore.callback(setattr, cublas, "allow_fp16_accumulation", cublas.allow_fp16_accumulation)
        cublas.allow_fp16_accumulation = False
        with torch.autocast(device.type, enabled=False):
            yield


def to_float64(values: Tensor) -> Tensor:
    """Return `values` in float64: on their own device, or on the CPU for an Apple GPU, which has no float64."""
    return (values.cpu() if values.device.type == "mps" else values).double()
