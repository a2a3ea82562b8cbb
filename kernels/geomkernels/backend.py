"""Selects a Triton kernel or its PyTorch implementation, and compiles kernels off the calling thread.

Compilation takes seconds. Until it ends, and wherever it fails, the PyTorch implementation runs.
"""

import logging
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import Tensor

from geomkernels.compat import build_launcher

if TYPE_CHECKING:
    from triton import JITFunction
    from triton.compiler import CompiledKernel

Backend = Literal["auto", "triton", "torch"]
logger = logging.getLogger("geomcallback")

_INTERPRETER_CAPABILITY = 90
_COMPILER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="geomkernels-compiler")
_COMPILED_KERNELS: ContextVar["list[CompiledKernel] | None"] = ContextVar("compiled_kernels", default=None)


def should_use_triton(
    backend: Backend, device: torch.device, is_large: bool, module_name: str, *signature: Hashable
) -> bool:
    """Return whether to launch a Triton kernel. With "auto", the first large problem starts its compilation.

    Args:
        backend: "triton" and "torch" force the choice.
        device: The device of the inputs.
        is_large: Whether the problem is large enough for the kernel to be worth compiling.
        module_name: The kernel's module, whose `launch_example(capability, *signature)` launches it on CPU tensors.
        signature: The dtypes and sizes on which the compiled code depends.

    Raises:
        ValueError: If `backend` is not one of its three values.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, but is {backend!r}")
    if backend != "auto":
        return backend == "triton"
    compilation = _start_compilation(device, module_name, signature) if is_large and device.type == "cuda" else None
    return compilation is not None and compilation.done() and compilation.result()


def wait_for_compilation() -> None:
    """Block until every kernel that earlier calls started to compile is ready, or has failed."""
    _COMPILER.submit(lambda: None).result()


def launch_kernel(kernel: "JITFunction", grid: tuple[int, ...], *args: object, **options: object) -> None:
    """Launch `kernel`. Inside `compile_kernels`, only compile it."""
    compiled_kernels = _COMPILED_KERNELS.get()
    if compiled_kernels is None:
        kernel[grid](*args, **options)
    else:
        compiled_kernels.append(kernel.warmup(*args, grid=grid, **options))


def compile_kernels(launch: Callable[..., object], *args: object) -> "list[CompiledKernel]":
    """Compile the kernels that `launch(*args)` would launch, without running anything on a GPU."""
    compiled_kernels: list[CompiledKernel] = []
    token = _COMPILED_KERNELS.set(compiled_kernels)
    try:
        launch(*args)
    finally:
        _COMPILED_KERNELS.reset(token)
    return compiled_kernels


@contextmanager
def select_device(device: torch.device) -> Iterator[int]:
    """Make `device` current, as Triton launches on the current device. Yields its capability, such as 90."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        yield _get_capability(device) if device.type == "cuda" else _INTERPRETER_CAPABILITY


def validate_shape(name: str, tensor: Tensor, **sizes: int | None) -> None:
    """Raise ValueError unless `tensor` has one dimension for each of `sizes`. None accepts any positive size."""
    if tensor.ndim != len(sizes) or not all(
        actual > 0 and expected in (None, actual) for expected, actual in zip(sizes.values(), tensor.shape, strict=True)
    ):
        shape = ", ".join(label if size is None else f"{label}={size}" for label, size in sizes.items())
        raise ValueError(f"{name} must have the non-empty shape [{shape}], but has {list(tensor.shape)}")


def _get_capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def _start_compilation(device: torch.device, module_name: str, signature: tuple[Hashable, ...]) -> Future[bool] | None:
    # The kernels are written for NVIDIA's devices, which Triton supports from compute capability 8.0.
    if torch.version.hip or not find_spec("triton") or _get_capability(device) < 80:
        return None

    def compile_example(launch_example: Callable[..., object]) -> bool:
        with _log_failure():  # Triton builds its launchers with a C compiler, which many images lack
            torch.cuda.set_device(device)
            for kernel in compile_kernels(launch_example, _get_capability(device), *signature):
                build_launcher(kernel)
            return True
        return False

    with _log_failure():
        # Imported on this thread, because two threads that import Triton can see it partly initialized.
        return _COMPILER.submit(compile_example, import_module(module_name).launch_example)
    return None


@contextmanager
def _log_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("Triton cannot run here, so the slower PyTorch implementation is used: %s", error)
