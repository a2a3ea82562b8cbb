"""Finds how to call a model and where its output head is, by running it on a few tokens."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from geomcallback.errors import UnsupportedModelError, format_error
from geomcallback.models.adapter import ForwardCandidate
from geomcallback.models.declarations import find_declared_module
from geomcallback.models.forward_call import ForwardCall
from geomcallback.models.logits import are_logits_close, compute_position_distances, find_unmasked_columns
from geomcallback.models.position_pruning import PruningPlan, TracedCall, propose_pruning_plans
from geomcallback.models.precision import CastPolicy

FORWARD_ADVICE = "Pass forward=, a function (model, input_ids [batch, length]) -> logits [batch, length, vocabulary]"
ROW_MIXING_MESSAGE = f"the model's logits for one row of a batch depend on the other rows. {FORWARD_ADVICE}"
# Each limit is a fraction of the effect that changing a token has on its own position.
_CAUSALITY_LIMIT = 3e-4  # at earlier positions; a BERT with fresh weights gives 1e-2
_ROW_MIXING_LIMIT = 3e-3  # in other rows, where kernels may round differently
_NOISE_FACTOR = 10  # times the difference between two identical calls, which a stochastic model adds to each limit


@dataclass(frozen=True, kw_only=True)
class Discovery:
    """A call that works, and what one traced pass showed."""

    call: ForwardCall
    logits: Tensor  # of the trial batch
    hidden_size: int = 0
    pruning_plans: tuple[PruningPlan, ...] = ()
    rounds_to_float8: bool = False
    is_deterministic: bool = True


def build_trial_batch(length: int, vocab_size: int) -> Tensor:
    """Return [3, length] ids: a sequence, that sequence with its second half changed, and the first again."""
    ids = (torch.arange(length) + 5) % vocab_size
    return torch.stack([ids, torch.cat([ids[: length // 2], ids[length // 2 :].roll(1)]), ids])


def discover_call(
    root: nn.Module, device: torch.device, candidates: Iterable[ForwardCandidate], trial: Tensor
) -> Discovery:
    """Return the first of `candidates` that gives logits for `trial`, under the most precise policy that works.

    Raises:
        UnsupportedModelError: If none does, or the model is not causal, mixes rows or rounds activations to float8.
    """
    failures = []
    for function, policy in product(candidates, CastPolicy):
        try:
            discovery = _trace_call(ForwardCall(root=root, device=device, function=function, policy=policy), trial)
        except Exception as error:
            failures.append(error)
            continue
        if discovery.rounds_to_float8:
            raise UnsupportedModelError(
                "the model rounds its activations to float8, and that noise would be measured as dimension. "
                "Pass forward=, a function that runs it with float8 switched off, or measure dequantized checkpoints"
            )
        return _select_layout(discovery, trial)
    cause = failures[0] if failures else UnsupportedModelError("it has no forward method that takes token ids")
    raise UnsupportedModelError(
        f"{type(root).__name__} could not be run as a causal language model, from token ids to logits: "
        f"{format_error(cause)}. {FORWARD_ADVICE}"
    ) from cause


def is_head_separable(discovery: Discovery, trial: Tensor, placeholder_ids: Tensor) -> bool:
    """Return whether the logits are a function of the head's input alone, at any number of positions."""
    call, captured = discovery.call, []
    with call.replace_head_input(lambda hidden: captured.append(hidden[0].float()) or hidden):  # type: ignore[func-returns-value]
        expected = call.gather_logits(call.run(trial[:1]))[0]
    actual = call.replay_head(captured[0].flip(0), placeholder_ids).flip(0)
    return actual.shape == expected.shape and bool(are_logits_close(actual, expected, find_unmasked_columns(expected)))


def exceeds_row_mixing_limit(discovery: Discovery, difference: Tensor, noise: float = 0.0) -> bool:
    """Return whether `difference`, a distance between logits by position, is more than rounding."""
    effect = compute_position_distances(discovery.logits[0, 1:], discovery.logits[0, :-1]).mean()
    limit = _ROW_MIXING_LIMIT * (10 if discovery.call.policy.rounds_activations else 1)
    rounding = 1e-6 * compute_position_distances(discovery.logits, discovery.logits * 0).mean()
    return bool(difference.mean() > limit * effect + rounding + _NOISE_FACTOR * noise)


def _select_layout(discovery: Discovery, trial: Tensor) -> Discovery:
    """Return `discovery` if its rows are independent, or else its sequence-first variant if that one's are."""
    if (verified := _verify_rows(discovery, trial)) is None:
        try:
            transposed = _trace_call(replace(discovery.call, is_sequence_first=True, head=None), trial)
        except Exception as error:
            raise UnsupportedModelError(ROW_MIXING_MESSAGE) from error
        if (verified := _verify_rows(transposed, trial)) is None:
            raise UnsupportedModelError(ROW_MIXING_MESSAGE)
    return verified


def _verify_rows(discovery: Discovery, trial: Tensor) -> Discovery | None:
    """Return `discovery` with `is_deterministic` set, or None if rows are mixed. Raises if it is not causal."""
    call, logits, length = discovery.call, discovery.logits, trial.shape[1]
    noise = float(compute_position_distances(call.gather_logits(call.run(trial)), logits).mean())
    other_rows = torch.stack([trial[0].flip(0), trial[1], trial[0].roll(1)])
    row_effect = compute_position_distances(call.gather_logits(call.run(other_rows))[1], logits[1])
    index_effect = compute_position_distances(logits[2], logits[0])
    if any(exceeds_row_mixing_limit(discovery, effect, noise) for effect in (row_effect, index_effect)):
        return None
    token_effect = compute_position_distances(logits[1, -length:], logits[0, -length:])
    earlier, later = token_effect[: length // 2].mean(), token_effect[length // 2 :].mean()
    if earlier > _CAUSALITY_LIMIT * later + _NOISE_FACTOR * index_effect.mean():
        raise UnsupportedModelError(
            "this model is not causal: its predictions change with later tokens, as a masked model's do"
        )
    return replace(discovery, is_deterministic=not exceeds_row_mixing_limit(discovery, torch.tensor(noise)))


def _trace_call(call: ForwardCall, ids: Tensor) -> Discovery:
    """Run `call` once with hooks on every module, to find the head and any tensor-parallel mesh."""
    traced: list[TracedCall] = []
    meshes: list[Any] = []

    def record_mesh(module: nn.Module, _: object) -> None:
        # FSDP has gathered its weights by now, so those that are still distributed are tensor-parallel.
        meshes.extend(getattr(weight, "device_mesh", None) for weight in module.parameters(recurse=False))

    def record_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        if args and all(isinstance(x, Tensor) and x.ndim == 3 for x in (args[0], output)):
            traced.append(TracedCall(module, args[0].shape, output.shape, len(args) + len(kwargs) == 1))

    detector = _Float8Detector(ids.numel())
    with ExitStack() as hooks:
        for module in call.root.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(record_mesh))
                hooks.enter_context(module.register_forward_hook(record_call, prepend=True, with_kwargs=True))
        output = call.run(ids, observer=detector)
    shape = call.gather_logits(output).shape
    if shape[0] != len(ids) or shape[1] < ids.shape[1]:
        raise UnsupportedModelError(f"it gave logits of shape {list(shape)} for ids of shape {list(ids.shape)}")
    leading_shape = shape[:2][::-1] if call.is_sequence_first else shape[:2]
    counts = Counter(item.module for item in traced)
    traced = [
        item
        for item in traced
        if item.input_shape[:2] == leading_shape == item.output_shape[:2] and counts[item.module] == 1
    ]
    hidden_sizes = {item.module: item.input_shape[2] for item in traced if item.output_shape[2] >= shape[2]}
    declared = find_declared_module(call.root, "get_output_embeddings")
    head = declared if declared in hidden_sizes else next(reversed(hidden_sizes), None)
    mesh = next((mesh for mesh in reversed(meshes) if mesh is not None), None)
    call = replace(call, head=head, tensor_parallel_mesh=mesh)
    return Discovery(
        call=call,
        logits=call.gather_logits(output),
        hidden_size=0 if head is None else hidden_sizes[head],
        pruning_plans=() if head is None or call.is_sequence_first else propose_pruning_plans(call.root, traced, head),
        rounds_to_float8=detector.has_detected,
    )


class _Float8Detector(TorchFunctionMode):
    """Detects a float8 tensor with one row for each of `token_count` tokens, which is an activation."""

    def __init__(self, token_count: int) -> None:
        super().__init__()
        self._token_count, self.has_detected = token_count, False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result.dtype.is_floating_point and result.dtype.itemsize == 1:
            self.has_detected |= math.prod(result.shape[:-1]) == self._token_count
        return result
