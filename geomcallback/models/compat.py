"""Every private attribute of PyTorch and Transformers that this package reads or sets, each with its reason.

`tests/language_model/test_compat.py` fails if a library changes one.
"""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The config attribute behind Transformers' `_attn_implementation`, whose setter would also change sub-configs.
ATTENTION_IMPLEMENTATION_ATTRIBUTE = "_attn_implementation_internal"


def get_parameter_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live dict of `module`'s own parameters. No public method replaces one by a plain tensor."""
    return vars(module)["_parameters"]


def get_buffer_dict(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the live dict of `module`'s own buffers. `named_buffers` omits those that are None."""
    return vars(module)["_buffers"]


def get_compiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside a `torch.compile` wrapper, or None. The wrapper's class is private too."""
    return vars(module)["_modules"].get("_orig_mod")


def is_dynamo_imported() -> bool:
    """Return whether anything can have been compiled. Importing Dynamo to ask it would take seconds."""
    return "torch._dynamo" in sys.modules


def get_fsdp1_module(module: nn.Module) -> nn.Module | None:
    """Return the module inside an FSDP1 wrapper, or None, without importing FSDP."""
    return vars(module)["_modules"].get("_fsdp_wrapped_module")


def count_fsdp1_parameters(wrapper: nn.Module) -> int:
    """Return the unsharded size of an FSDP1 wrapper's flat parameter. The public way gathers the weights."""
    flat_parameter = vars(wrapper)["_handle"] and vars(wrapper)["_handle"].flat_param
    return 0 if flat_parameter is None else flat_parameter._unpadded_unsharded_size.numel()


def get_fsdp2_device(module: nn.Module) -> torch.device:
    """Return the compute device of an FSDP2 module. Its parameters may be offloaded to the CPU."""
    return module._get_fsdp_state()._device  # type: ignore[operator]


def iter_mesh_axes(mesh: "DeviceMesh") -> Iterator[tuple[str, int]]:
    """Yield the name and size of each axis of `mesh`, of its root mesh, and of the other views of that root.

    A parameter holds only a slice of the job's mesh. torchtitan's root mesh has the single axis "world", and its
    other axes survive only in the descriptions of the process groups that the root has registered.
    """
    root = mesh._get_root_mesh()
    for view in (mesh, root):
        yield from zip(view.mesh_dim_names or (), view.shape, strict=False)
    for group in root._pg_registry.values():
        yield group.group_desc.removeprefix("mesh_"), group.size()


def supports_sdpa(model: nn.Module) -> bool:
    """Return whether a Transformers model computes the same function with `attn_implementation="sdpa"`."""
    return bool(getattr(type(model), "_supports_sdpa", False))
