"""The ways in which a module might take token ids and return logits."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from geomcallback.config import ForwardFunction
from geomcallback.errors import UnsupportedModelError, format_error
from geomcallback.models import compat, parallelism

type ForwardCandidate = Callable[..., object]  # (ids, **options) -> the model's output


def resolve_forward(forward: ForwardFunction | str) -> ForwardFunction:
    """Return `forward`, or import the function that it names. Raises ValueError if there is none."""
    try:
        function = pkgutil.resolve_name(forward) if isinstance(forward, str) else forward
    except (ValueError, ImportError, AttributeError) as error:
        raise ValueError(
            f"forward must name an importable 'MODULE:FUNCTION', got {forward!r}: {format_error(error)}"
        ) from error
    if not callable(function):
        raise ValueError(f"forward must be or name a function, got {forward!r} of type {type(function).__name__}")
    return function


def iter_forward_candidates(module: nn.Module) -> Iterator[ForwardCandidate]:
    """Yield calls of `module`'s own forward method, then those of the single model inside a LightningModule."""
    fsdp1_module = compat.get_fsdp1_module(module)
    inner = parallelism.unwrap_model(module if fsdp1_module is None else fsdp1_module)
    if type(inner).forward.__module__.split(".")[-2:] != ["core", "module"]:  # Lightning's placeholder
        yield from _iter_signature_candidates(module, inner)
    # A backbone without its head could be mistaken for a model, so only a LightningModule's children are tried.
    if hasattr(type(inner), "training_step"):
        children = [parallelism.unwrap_model(child) for child in inner.children() if _has_weights(child)]
        trainable = [child for child in children if any(weight.requires_grad for weight in child.parameters())]
        if len(trainable or children) == 1:
            for candidate in iter_forward_candidates((trainable or children)[0]):
                yield candidate if inner is module else partial(_call_through_wrapper, module, inner, candidate)


def find_cache_argument(module: nn.Module) -> str | None:
    """Return the name of the argument that takes a key-value cache, which differs between Transformers releases."""
    names = inspect.signature(type(module).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in names and "use_cache" in names), None)


def extract_logits(output: object) -> Tensor:
    """Return the logits in a model's output: a tensor, a mapping, an object with `logits`, or a tuple."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    output = getattr(output, "logits", output)
    if isinstance(output, (tuple, list)):
        output = next((item for item in output if isinstance(item, Tensor) and item.ndim == 3), None)
    if not (isinstance(output, Tensor) and output.ndim == 3 and output.is_floating_point()):
        raise UnsupportedModelError("its output holds no logits of shape [batch, length, vocabulary]")
    return output


def _has_weights(module: nn.Module) -> bool:
    """FSDP1 replaces parameters by plain tensor attributes."""
    return any(compat.get_parameter_dict(part) or "weight" in vars(part) for part in module.modules())


def _iter_signature_candidates(module: nn.Module, inner: nn.Module) -> Iterator[ForwardCandidate]:
    parameters = inspect.signature(type(inner).forward).parameters
    mask = parameters.get("attention_mask")
    if mask is not None and mask.default is mask.empty:
        yield lambda ids, **options: module(ids, attention_mask=torch.ones_like(ids), **options)
    elif "input_ids" in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
        yield lambda ids, **options: module(input_ids=ids, **options)
    if "input_ids" not in parameters:
        yield lambda ids, **options: module(ids, **options)
    if "targets" in parameters:  # nanoGPT returns only the last position without them
        yield lambda ids: module(ids, targets=ids)
    if "batch" in parameters:
        yield lambda ids: module({"input_ids": ids, "attention_mask": torch.ones_like(ids)})


def _call_through_wrapper(wrapper: nn.Module, inner: nn.Module, candidate: ForwardCandidate, ids: Tensor) -> object:
    """FSDP1 gathers its root's weights only in its own forward, so `candidate` replaces `inner.forward` for a call."""
    vars(inner)["forward"] = candidate
    try:
        return wrapper(ids)
    finally:
        del vars(inner)["forward"]
