"""Selects the head strategy, by comparing each with the model's own logits on a few tokens."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from geomcallback.errors import NonFiniteError, UnsupportedModelError
from geomcallback.models.discovery import ROW_MIXING_MESSAGE
from geomcallback.models.language_model import LanguageModel
from geomcallback.models.logits import are_logits_close, compute_position_distances, find_unmasked_columns
from geomcallback.models.parallelism import gather_full_tensor
from geomcallback.models.position_pruning import PruningPlan
from geomcallback.probe.heads.base import HeadStrategy
from geomcallback.probe.heads.factored import FactoredHead, LinearHead, fit_linear_head
from geomcallback.probe.heads.opaque import OpaqueHead
from geomcallback.probe.heads.streamed import StreamedHead
from geomcallback.probe.logit_features import VocabularyMask
from geomcallback.probe.transfers import copy_to_host, upload_indices

SAMPLE_LENGTH = 16
_PRUNING_TOLERANCE = 1e-4  # as a fraction of the distance between consecutive hidden states
_ROW_MIXING_LIMIT = 0.03  # between equal rows of a batch, as a fraction of the distance between different rows


@dataclass(frozen=True)
class HeadSelection:
    head: HeadStrategy
    sketched_head: HeadStrategy  # one that also runs in float64
    forward_tokens: int


@dataclass(frozen=True)
class _SamplePass:
    logits: Tensor  # [3, length, vocabulary]; rows 0 and 2 have the same input
    hidden: Tensor | None = None  # [length, hidden], of row 0
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class _SampleChecks:
    vocabulary: VocabularyMask
    hidden: Tensor | None
    logits: Tensor
    linear_head: LinearHead | None  # if it reproduces `logits`
    pruning: PruningPlan | None  # the first that changes no state


def select_head(model: LanguageModel, sample: np.ndarray, document_length: int, may_prune: bool) -> HeadSelection:
    """Return the cheapest strategy that reproduces the logits of `sample`, for documents of `document_length` tokens.

    This runs at each probe, since training can make a linear head non-linear (a LoRA, a soft cap). A linear head
    takes one forward pass, unless `may_prune`, and one synchronization.

    Raises:
        NonFiniteError: If the logits hold NaN or infinity.
        UnsupportedModelError: If the model has come to mix the rows of a batch.
    """
    distributed = model.distributed
    plans = model.pruning_plans if may_prune and model.info.is_head_separable and len(sample) >= 4 else ()
    checks = distributed.run_synchronized(lambda: _check_sample(model, sample, plans))
    vocabulary, token_count = checks.vocabulary, (3 + len(plans)) * len(sample)

    def check_replay() -> bool:
        assert checks.hidden is not None
        try:
            replayed = model.compute_logits_from_hidden(checks.hidden.flip(0)).flip(0)
        except (RuntimeError, ValueError, IndexError):
            if model.is_sharded:
                raise
            return False
        return replayed.shape == checks.logits.shape and bool(
            are_logits_close(replayed, checks.logits, vocabulary.mask)
        )

    is_linear = all(distributed.gather(lambda: checks.linear_head is not None))
    needs_replay = model.info.is_head_separable and not is_linear
    token_count += needs_replay * model.placeholder_ids.numel()
    sketched_head: HeadStrategy
    if is_linear or (needs_replay and all(distributed.gather(check_replay))):
        sketched_head = StreamedHead(model, vocabulary, document_length, checks.pruning)
    else:
        sketched_head = OpaqueHead(model, vocabulary, document_length)
    if not is_linear or (linear_head := checks.linear_head) is None:
        return HeadSelection(sketched_head, sketched_head, token_count)
    head = distributed.run_synchronized(lambda: FactoredHead(model, vocabulary, linear_head, checks.pruning))
    return HeadSelection(head, sketched_head, token_count)


def _check_sample(model: LanguageModel, sample: np.ndarray, plans: tuple[PruningPlan, ...]) -> _SampleChecks:
    (ids,) = upload_indices([np.stack([sample, (sample + 1) % model.info.input_vocab_size, sample])], model.device)
    result = _run_sample(model, ids)
    logits, hidden = result.logits[0], result.hidden
    mask = find_unmasked_columns(logits)
    linear_head, is_linear = None, mask.new_zeros(())
    if hidden is not None and result.weight is not None and result.bias is not None:
        linear_head, predicted = fit_linear_head(result.weight, result.bias, hidden, logits, mask)
        is_linear = are_logits_close(predicted, logits, mask)
    flags = [mask.sum(), torch.where(mask, logits, 0).isfinite().all(), _detect_row_mixing(result.logits), is_linear]
    flags += [_verify_pruning(model, plan, ids[:1], hidden) for plan in plans if hidden is not None]
    count, is_finite, mixes_rows, is_linear, *is_valid = (value.item() for value in copy_to_host(flags))
    if not is_finite:
        raise NonFiniteError("the model's logits are not finite: they hold NaN or infinity")
    if mixes_rows and model.info.is_deterministic:
        raise UnsupportedModelError(ROW_MIXING_MESSAGE)
    pruning = next((plan for plan, valid in zip(plans, is_valid, strict=True) if valid), None)
    return _SampleChecks(VocabularyMask(mask, count), hidden, logits, linear_head if is_linear else None, pruning)


def _run_sample(model: LanguageModel, ids: Tensor) -> _SamplePass:
    """Run `ids`, and read the head's input and its weights while they are gathered."""
    if not model.info.is_head_separable:
        return _SamplePass(model.compute_logits(ids))
    captured, info, device = {}, model.info, model.device

    def capture(hidden: Tensor) -> Tensor:
        captured["hidden"] = hidden[0, -ids.shape[1] :].to(device, torch.float32)
        weight, bias = (getattr(model.call.head, name, None) for name in ("weight", "bias"))
        is_readable = isinstance(weight, Tensor) and weight.is_floating_point() and not weight.is_meta
        if is_readable and weight.shape[1:] == (info.hidden_size,) and len(weight) >= info.vocab_size:  # type: ignore[union-attr, arg-type]
            weight = gather_full_tensor(weight.detach())[: info.vocab_size]  # type: ignore[union-attr]
            if not type(weight).__module__.startswith(
                "torchao."
            ):  # a quantized tensor subclass is left to the model's own head
                captured["weight"] = weight.to(device, copy=model.is_sharded)
                captured["bias"] = torch.zeros(info.vocab_size, dtype=torch.float32, device=device)
                if isinstance(bias, Tensor):
                    captured["bias"] += gather_full_tensor(bias.detach())[: info.vocab_size].to(device)
        return hidden

    with model.call.replace_head_input(capture):
        logits = model.compute_logits(ids)
    return _SamplePass(logits, **captured)


def _detect_row_mixing(logits: Tensor) -> Tensor:
    """Inspection cannot see mixing in layers whose weights start at zero, so each probe looks again."""
    others = torch.stack([logits[2], logits[1], logits[0] * 0])
    equal_rows, different_rows, norm = compute_position_distances(others, logits[0]).median(1).values
    return equal_rows > _ROW_MIXING_LIMIT * different_rows + 1e-4 * norm


def _verify_pruning(model: LanguageModel, plan: PruningPlan, ids: Tensor, hidden: Tensor) -> Tensor:
    output_count = ids.shape[1] // 4
    try:
        pruned = model.compute_hidden_states(ids, output_count, pruning=plan)[0]
        error = (pruned - hidden[-output_count:]).norm(dim=1).max()
    except (RuntimeError, ValueError, IndexError):
        return hidden.new_zeros((), dtype=torch.bool)
    return error <= _PRUNING_TOLERANCE * hidden.diff(dim=0).norm(dim=1).median()
