"""Runs a model in the middle of training, and restores everything that a forward pass can change."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from geomcallback.models import compat
from geomcallback.models.operator_overrides import find_forward_override
from geomcallback.models.parallelism import is_distributed_tensor, is_fsdp1_wrapper, is_fsdp2_module
from geomkernels import force_float32_matmul

_MAX_EAGER_COPY_ELEMENTS = 2**22  # a larger buffer is usually a mask or packed weights, and is copied only if written
_PACKED_WEIGHT_NAME = "qweight"  # the buffer that holds the weights of GPTQ and AWQ layers
_DISABLED_CONFIG_FLAGS = ("use_cache", "output_router_logits", "output_hidden_states", "output_attentions")


@contextmanager
def isolate_rng_state(device: torch.device, seed: bool = True) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and PyTorch (CPU and `device`) after the block.

    With `seed`, the block starts from fixed states of the CPU's generators.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        if seed:
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
        yield


@contextmanager
def isolate_model_state(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Run the block in evaluation mode, uncompiled and without gradients.

    Training flags, buffers, cached attributes, configs and generators are restored afterwards.
    """
    with ExitStack() as restore:
        restore.enter_context(isolate_rng_state(device))
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.no_grad())
        restore.enter_context(force_float32_matmul(device))
        if device.type == "cuda":
            restore.enter_context(torch.cuda.device(device))
        if compat.is_dynamo_imported():
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        large_buffers: list[Tensor] = []
        config_owners: dict[int, list[nn.Module]] = {}
        for module in model.modules():
            large_buffers += _isolate_buffers(module, restore)
            _isolate_module(module, restore)
            if (config := vars(module).get("config")) is not None:
                config_owners.setdefault(id(config), []).append(module)
        for owners in config_owners.values():
            _override_config(owners, restore)
        if large_buffers:
            restore.enter_context(_CopyOnWriteMode(large_buffers, restore))
        yield


def _save_values(tensor: Tensor, restore: ExitStack) -> None:
    restore.callback(tensor.data.copy_, tensor.clone())


def _isolate_buffers(module: nn.Module, restore: ExitStack) -> Iterator[Tensor]:
    """Save the module's small buffers, and yield the large ones."""
    buffers = compat.get_buffer_dict(module)
    for name, buffer in buffers.items():
        if buffer is None or name == _PACKED_WEIGHT_NAME or buffer.is_inference():
            continue
        if type(buffer) is Tensor and _PACKED_WEIGHT_NAME not in buffers:
            restore.callback(setattr, buffer, "data", buffer.data)  # a forward pass may assign to `data`
        if buffer.numel() <= _MAX_EAGER_COPY_ELEMENTS:
            _save_values(buffer, restore)
        else:
            yield buffer
    if isinstance(module, nn.Embedding) and module.max_norm is not None:  # a lookup rescales the rows in place
        _save_values(module.weight, restore)


def _isolate_module(module: nn.Module, restore: ExitStack) -> None:
    attributes, buffers, parameters = vars(module), compat.get_buffer_dict(module), compat.get_parameter_dict(module)
    restore.callback(attributes.__setitem__, "training", module.training)
    if not is_fsdp1_wrapper(module):  # its attributes are FSDP's record of the passes that have run
        restore.callback(_restore_attributes, module, dict(attributes), dict(buffers))
    if is_fsdp2_module(module):  # FSDP2 leaves the root module's weights gathered
        restore.callback(module.reshard)  # type: ignore[arg-type]
    if forward := find_forward_override(module):
        attributes.setdefault("forward", forward)
    weight, bias = parameters.get("weight"), parameters.get("bias")
    is_bitsandbytes = hasattr(weight, "quant_state") or hasattr(weight, "SCB")
    if is_bitsandbytes and bias is not None and not is_distributed_tensor(bias):
        restore.callback(setattr, bias, "data", bias.data)  # the layer casts it to the input's dtype
    if is_bitsandbytes and hasattr(module, "compute_dtype"):
        attributes.update(compute_dtype=torch.float32, compute_type_is_set=True)
    # The flag is set directly, as some `eval()` methods merge weights. Quantized layers have no dropout, and in
    # evaluation mode may permanently repack their weights for a kernel that takes only bf16.
    attributes["training"] = is_bitsandbytes or _PACKED_WEIGHT_NAME in buffers


def _restore_attributes(module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Tensor | None]) -> None:
    """Discard caches, such as rotary tables, that were filled for the probe's lengths and precision."""
    live_buffers = compat.get_buffer_dict(module)
    if live_buffers.get(_PACKED_WEIGHT_NAME) is not buffers.get(_PACKED_WEIGHT_NAME):
        return  # the layer repacked its weights nonetheless, and its new attributes describe the new layout
    for live, saved in ((vars(module), attributes), (live_buffers, buffers)):
        for name in live.keys() - saved.keys():
            del live[name]
        live.update(saved)


def _override_config(owners: Sequence[nn.Module], restore: ExitStack) -> None:
    """Switch off the optional outputs in the config that `owners` share, and FlashAttention, which needs 16 bits."""
    settings = getattr(owners[0].config, "__dict__", {})
    changes: dict[str, object] = {name: False for name in _DISABLED_CONFIG_FLAGS if settings.get(name)}
    if "flash" in str(settings.get(compat.ATTENTION_IMPLEMENTATION_ATTRIBUTE)):
        # SDPA has neither attention sinks nor soft caps, which eager attention computes.
        is_sdpa_equal = any(map(compat.supports_sdpa, owners)) and not settings.get("attn_logit_softcapping")
        changes[compat.ATTENTION_IMPLEMENTATION_ATTRIBUTE] = "sdpa" if is_sdpa_equal else "eager"
    if changes:
        restore.callback(settings.update, {name: settings[name] for name in changes})
        settings.update(changes)


class _CopyOnWriteMode(TorchFunctionMode):
    """Saves each of `buffers` just before the first in-place operator on it, or on a view of it."""

    def __init__(self, buffers: Sequence[Tensor], restore: ExitStack) -> None:
        super().__init__()
        self._restore = restore.enter_context(ExitStack())  # closed after this mode has exited
        self._unsaved: dict[int, list[Tensor]] = {}
        for buffer in buffers:
            self._unsaved.setdefault(_get_storage_key(buffer), []).append(buffer)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        is_inplace = name.startswith(("__setitem", "__i")) if name.endswith("__") else name.endswith("_")
        target = args[0] if args and (is_inplace or kwargs.get("inplace")) else kwargs.get("out")
        for tensor in target if isinstance(target, (list, tuple)) else (target,):
            for buffer in self._unsaved.pop(_get_storage_key(tensor), ()) if isinstance(tensor, Tensor) else ():
                _save_values(buffer, self._restore)
        return func(*args, **kwargs)


def _get_storage_key(tensor: Tensor) -> int:
    has_storage = type(tensor) is Tensor and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if has_storage else id(tensor)
