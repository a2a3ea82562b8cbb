"""How a model is wrapped and distributed across processes. Detected by attributes, so nothing is imported."""

import zlib

import torch
from torch import Tensor, nn

from geomcallback.distributed import DistributedContext
from geomcallback.errors import UnsupportedModelError
from geomcallback.models import compat

_UNSUPPORTED_AXES = {
    "pp": "pipeline",
    "pipeline_parallel": "pipeline",
    "cp": "context",
    "context_parallel": "context",
    "ep": "expert",
}
_PIPELINE_MESSAGE = "pipeline parallelism is not supported, as no process holds the whole model"
WATCH_ADVICE = "Measure the run's checkpoints with `geomcallback watch`"


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return `model` without the wrappers that only compile it or synchronize its replicas."""
    if not isinstance(model, nn.Module):
        raise UnsupportedModelError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if (inner := compat.get_compiled_module(model)) is not None:
        return unwrap_model(inner)
    if _is_replica_wrapper(model) or isinstance(model, nn.DataParallel):
        return unwrap_model(model.get_submodule("module"))
    return model


def is_fsdp1_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is a `FullyShardedDataParallel`."""
    return compat.get_fsdp1_module(module) is not None


def is_fsdp2_module(module: nn.Module) -> bool:
    """Return whether `fully_shard` was applied to `module`."""
    return callable(getattr(type(module), "reshard", None))


def is_distributed_tensor(tensor: object) -> bool:
    """Return whether `tensor` is a `DTensor`."""
    return hasattr(tensor, "placements")


def is_sharded(model: nn.Module) -> bool:
    """Return whether a forward pass needs every process: FSDP, tensor parallelism or ZeRO-3."""
    return any(map(is_fsdp1_wrapper, model.modules())) or any(
        is_distributed_tensor(parameter) or hasattr(parameter, "ds_id") for parameter in model.parameters()
    )


def is_replicated(model: nn.Module) -> bool:
    """Return whether `model` is or contains a DDP wrapper or a DeepSpeed engine."""
    return any(map(_is_replica_wrapper, model.modules()))


def _is_replica_wrapper(module: nn.Module) -> bool:
    return isinstance(module, nn.parallel.DistributedDataParallel) or hasattr(type(module), "zero_optimization_stage")


def validate_parallelism(model: nn.Module, distributed: DistributedContext) -> None:
    """Raise UnsupportedModelError on every process if `model` is pipeline-, context- or expert-parallel."""

    def validate_and_hash_layers() -> int:
        for module_type in {type(module) for module in model.modules()}:
            bases = [base for base in module_type.__mro__ if base.__module__.startswith(("torch.", "deepspeed."))]
            if any("pipe" in base.__module__.split(".") or "Pipeline" in base.__name__ for base in bases):
                raise UnsupportedModelError(f"{_PIPELINE_MESSAGE}. {WATCH_ADVICE}")
        for mesh in {parameter.device_mesh for parameter in model.parameters() if is_distributed_tensor(parameter)}:  # type: ignore[attr-defined]
            for name, size in compat.iter_mesh_axes(mesh):
                if size > 1 and name in _UNSUPPORTED_AXES:
                    raise UnsupportedModelError(
                        f"the device mesh has an axis {name!r} of size {size}, and {_UNSUPPORTED_AXES[name]} "
                        f"parallelism is not supported. {WATCH_ADVICE}"
                    )
        return zlib.crc32(" ".join(name for name, _ in model.named_modules()).encode())

    checksums = distributed.gather(validate_and_hash_layers)
    if rank := next((rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]), None):
        raise UnsupportedModelError(f"ranks 0 and {rank} hold different layers: {_PIPELINE_MESSAGE}. {WATCH_ADVICE}")


def initialize_fsdp1(model: nn.Module) -> None:
    """Run FSDP1's lazy initialization, which casts the buffers once and must not run in a probe's precision."""
    for module in filter(is_fsdp1_wrapper, model.modules()):
        module.check_is_root()  # type: ignore[operator]


def get_input_device(model: nn.Module) -> torch.device:
    """Return the device on which `model` takes its token ids."""
    for module in model.modules():
        if is_fsdp1_wrapper(module):
            return torch.device(vars(module)["compute_device"])
        if is_fsdp2_module(module):
            return compat.get_fsdp2_device(module)
    return next((parameter.device for parameter in model.parameters() if not parameter.is_meta), torch.device("cpu"))


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return a plain tensor from one that may be a `DTensor`."""
    return tensor.full_tensor() if is_distributed_tensor(tensor) else tensor  # type: ignore[attr-defined]


def count_parameters(model: nn.Module) -> int:
    """Return the number of weights in `model`, over all shards and before any 4-bit packing."""
    if wrappers := list(filter(is_fsdp1_wrapper, model.modules())):
        return sum(map(compat.count_fsdp1_parameters, wrappers))
    total = 0
    for parameter in model.parameters():
        unpacked_shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
        total += unpacked_shape.numel() if unpacked_shape else getattr(parameter, "ds_numel", parameter.numel())
    return total
