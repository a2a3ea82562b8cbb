"""A device that computes on the CPU, but rejects what a GPU rejects, and records where a GPU would synchronize.

Importing this makes it the process's accelerator for good, so only a process of its own may.
"""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_TRANSFERS = {aten._to_copy, aten.copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# These return a value to the host, have an output shape that depends on values, or check an error code.
_SYNCHRONIZING = {
    aten._local_scalar_dense, aten.equal, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.bincount,
    aten._unique2, aten.unique_dim, aten.unique_consecutive, aten._linalg_eigh, aten._linalg_svd,
    aten._linalg_check_errors,
}  # fmt: skip
SYNCHRONIZATIONS = []  # the operators at which CUDA would have waited for the device


class _Backend(backend_registration._DummyBackendModule):
    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("fake", _Backend())
torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would move its data out of the mode's sight
DEVICE = torch.device("fake:0")


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run_operator(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        return self.cpu().numpy(force=True) if force else super().numpy()


class FakeDeviceMode(TorchDispatchMode):
    """Tensors can be made on `DEVICE` inside this."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run_operator(operation, args, kwargs or {})


def _run_operator(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_input_on_device = any(isinstance(tensor, FakeDeviceTensor) for tensor in tensors)
    is_output_on_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else is_input_on_device
    if not is_input_on_device and not is_output_on_device:
        return operation(*args, **kwargs)
    _validate_same_device(operation, args, tensors)
    if _would_synchronize(operation, args, kwargs, is_output_on_device):
        SYNCHRONIZATIONS.append(operation)
    plain_args, plain_kwargs = tree_map_only(FakeDeviceTensor, lambda tensor: tensor.on_cpu, (args, kwargs))
    if "device" in kwargs:
        plain_kwargs["device"] = "cpu"
    result = operation(*plain_args, **plain_kwargs)
    if operation.overloadpacket is aten.copy_:
        return args[0]
    if not is_output_on_device:
        return result
    if operation.overloadpacket is aten.resize_:
        args[0].data = FakeDeviceTensor(result)
        return args[0]
    return return_and_correct_aliasing(operation, args, kwargs, tree_map_only(torch.Tensor, FakeDeviceTensor, result))


def _would_synchronize(operation, args, kwargs, is_output_on_device):
    packet, is_on_device = operation.overloadpacket, [isinstance(arg, FakeDeviceTensor) for arg in args]
    if packet is aten._to_copy:
        return not is_output_on_device or not (is_on_device[0] or kwargs.get("non_blocking"))
    if packet is aten.copy_:
        return not is_on_device[0] or not (is_on_device[1] or args[1].ndim == 0 or args[2:] == (True,))
    if packet in _INDEXING:  # a mask is converted by `nonzero`, and host indices by a blocking copy
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or not isinstance(index, FakeDeviceTensor) for index in indices)
    if operation is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return packet in _SYNCHRONIZING


def _validate_same_device(operation, args, tensors):
    if operation.overloadpacket in _TRANSFERS:
        return
    if operation.overloadpacket in _INDEXING and isinstance(args[0], FakeDeviceTensor):
        tensors = [args[0], *args[2:3]]
    if any(not isinstance(tensor, FakeDeviceTensor) and tensor.ndim for tensor in tensors):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")
