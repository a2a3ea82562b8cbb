"""Runs a model in a chosen precision, whatever its weights or its trainer use.

bf16 arithmetic displaces the states of some models by more than the distance between their closest pairs, and that
noise raises the measured dimension. Weights are upcast one operation at a time, so no copy of the model exists.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from geomcallback.models import compat
from geomcallback.models.operator_overrides import OPERATOR_OVERRIDES, dequantize_weight
from geomkernels import linear, rounded_linear

# Only linear layers may run in reduced precision. A general product can be a rotary table's angles, which need
# float32, and rounding attention's queries and keys to float16 changes a Pythia's dimension by up to 4%.
_UPCAST_OPERATORS = {
    "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "_grouped_mm", "grouped_mm", "conv1d", "conv2d",
    "layer_norm", "rms_norm", "group_norm", "batch_norm", "prelu", "lerp", "lstm", "gru", "rnn_tanh", "rnn_relu",
    "multi_head_attention_forward", "embedding_bag", "addmm", "scaled_dot_product_attention",
}  # fmt: skip
_CAST_OPERATORS = {"to", "type", "type_as", "bfloat16", "float"}
_16_BIT_DTYPES = (torch.bfloat16, torch.float16)
_MAX_CAST_ELEMENTS = 2**26  # of a weight, at once


class CastPolicy(IntEnum):
    """How activations and 16-bit weights are brought to one dtype. A model gets the first that it runs under."""

    UPCAST_OPERANDS = 0  # weights are upcast as known operators take them
    UPCAST_MODULE_WEIGHTS = 1  # and for the duration of a module's forward, for code that compares dtypes
    KEEP_MODEL_CASTS = 2  # the model's own casts to bf16 take effect, for kernels that accept nothing else
    DOWNCAST_MODULE_INPUTS = 3  # and a module's inputs are cast to the dtype of its weights

    @property
    def rounds_activations(self) -> bool:
        """Whether some activations have only 16 bits."""
        return self >= CastPolicy.KEEP_MODEL_CASTS


def get_reduced_precision_dtype(device: torch.device) -> torch.dtype | None:
    """Return a faster matmul dtype to try before float32. float16 is as fast as bf16, with three more bits."""
    return torch.float16 if device.type == "cuda" else None


def get_activation_dtype(matmul_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of sums and of all operators other than linear layers."""
    return torch.promote_types(matmul_dtype, torch.float32)


@contextmanager
def apply_precision(
    model: nn.Module, device: torch.device, matmul_dtype: torch.dtype, policy: CastPolicy
) -> Iterator[None]:
    """Run the block with the inputs of `model`'s linear layers in `matmul_dtype`."""
    upcasts_weights = policy == CastPolicy.UPCAST_MODULE_WEIGHTS or matmul_dtype == torch.float64
    with ExitStack() as stack:
        for module in model.modules() if upcasts_weights or policy == CastPolicy.DOWNCAST_MODULE_INPUTS else ():
            if compat.get_parameter_dict(module) and type(module) not in (nn.Linear, nn.Embedding):
                if upcasts_weights:
                    stack.enter_context(_upcast_weights_in_forward(module, get_activation_dtype(matmul_dtype)))
                else:
                    stack.enter_context(module.register_forward_pre_hook(_downcast_inputs))
        stack.enter_context(PrecisionMode(device, matmul_dtype, policy))
        yield


@contextmanager
def _upcast_weights_in_forward(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """The hooks run inside those of sharding libraries, which gather and release the weights."""
    parameters, originals = compat.get_parameter_dict(module), {}

    def upcast(*_: object) -> None:
        for name, weight in parameters.items():
            if weight is not None and _is_plain_tensor(weight) and weight.is_floating_point():
                originals[name], parameters[name] = weight, weight.to(dtype)

    def restore(*_: object) -> None:
        parameters.update(originals)
        originals.clear()

    with module.register_forward_pre_hook(upcast), module.register_forward_hook(restore, prepend=True):
        try:
            yield
        finally:
            restore()


def _downcast_inputs(module: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
    dtype = next((weight.dtype for weight in module.parameters(recurse=False) if weight.dtype in _16_BIT_DTYPES), None)
    return _cast_floats(args, dtype) if dtype else args


class PrecisionMode(TorchFunctionMode):
    """Linear layers take inputs of `matmul_dtype`. Their sums and all other operators have at least 32 bits."""

    def __init__(self, device: torch.device, matmul_dtype: torch.dtype, policy: CastPolicy) -> None:
        super().__init__()
        self._device_type, self._matmul_dtype, self._policy = device.type, matmul_dtype, policy
        self._dtype = get_activation_dtype(matmul_dtype)
        self._overrides = OPERATOR_OVERRIDES.get(device.type, {})

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # Trainers and models enter autocast inside `forward`, where an outer context has no effect.
        if torch.is_autocast_enabled(self._device_type):
            torch.set_autocast_enabled(self._device_type, False)
        if name in self._overrides and args and _is_plain_tensor(args[0]):
            func = self._overrides[name]
        if name == "linear":
            return self._apply_linear(*args, **kwargs)
        if name == "addmm" and not kwargs and _is_plain_tensor(args[2]) and args[0].shape == args[2].shape[1:]:
            return self._apply_linear(args[1], args[2].T, args[0])  # GPT-2's form of a linear layer
        if name in _UPCAST_OPERATORS:
            return _call_in_dtype(self._dtype, func, args, kwargs)
        if name == "cross_entropy":
            return args[0].new_zeros(())  # the model's own loss is unused, and its logits may have been truncated
        if name == "softmax" and kwargs.get("dtype") == torch.float32:
            kwargs = kwargs | {"dtype": self._dtype}
        if self._policy == CastPolicy.UPCAST_MODULE_WEIGHTS and _is_registered_operator(func):
            args = [_cast_floats(x, self._dtype) if isinstance(x, nn.Parameter) else x for x in args]
        result = func(*args, **kwargs)
        if name == "embedding":
            return _cast_floats(result, self._dtype)
        if name in _CAST_OPERATORS and not self._policy.rounds_activations and self._is_downcast(args[0], result):
            return args[0].to(result.device)
        return result

    def _apply_linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = dequantize_weight(weight)
        if weight.dtype == self._matmul_dtype or weight.numel() <= _MAX_CAST_ELEMENTS or hasattr(weight, "placements"):
            if self._matmul_dtype == self._dtype or input.dtype == torch.float64:
                return _call_in_dtype(self._dtype, linear, (input, weight, bias), {})
            return rounded_linear(input, weight, bias, self._matmul_dtype)
        row_count = max(1, _MAX_CAST_ELEMENTS // weight.shape[1])
        output = torch.cat([self._apply_linear(input, rows) for rows in weight.split(row_count)], dim=-1)
        return output if bias is None else output + bias

    def _is_downcast(self, source: Tensor, result: object) -> bool:
        # Sharding libraries cast flat vectors of weights for communication, and depend on the result's size.
        if not (isinstance(result, Tensor) and source.dtype == self._dtype != result.dtype and source.ndim > 1):
            return False
        return result.dtype in (torch.bfloat16, torch.float32)


def _is_registered_operator(func: object) -> bool:
    """Return whether `func` is an operator of `torch.ops`, as custom operators are."""
    return hasattr(func, "overloadpacket") or hasattr(func, "overloads")


def _cast_floats[T](value: T, dtype: torch.dtype) -> T:
    """Cast the float32 and 16-bit tensors in `value`, which may be a list or a tuple."""
    if isinstance(value, Tensor):
        needs_cast = value.dtype != dtype and value.dtype in (torch.float32, *_16_BIT_DTYPES)
        return value.to(dtype) if needs_cast else value  # type: ignore[return-value]
    return type(value)(map(partial(_cast_floats, dtype=dtype), value)) if type(value) in (list, tuple) else value  # type: ignore[call-arg, call-overload]


def _call_in_dtype(
    dtype: torch.dtype, func: Callable[..., Tensor], args: Sequence[object], kwargs: Mapping[str, Any]
) -> Tensor:
    result = func(*_cast_floats(args, dtype), **{name: _cast_floats(x, dtype) for name, x in kwargs.items()})
    out = kwargs.get("out")
    return result if out is None or out is result else out.copy_(result)


def _is_plain_tensor(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter)
