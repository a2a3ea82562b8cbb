"""The strategy for logits = scale * (W h + b) + offset, which gives exact distances without computing logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from geomcallback.geometry.rank import compute_effective_ranks
from geomcallback.models.language_model import LanguageModel
from geomcallback.models.logits import centre_logits
from geomcallback.models.position_pruning import PruningPlan
from geomcallback.probe.heads.base import collect_hidden_states
from geomcallback.probe.logit_features import LogitFeatures, VocabularyMask
from geomcallback.probe.windows import BatchPlan
from geomkernels import concatenate_chunks, head_logsumexp, iter_vocabulary_blocks, linear, to_float64

_MIN_GRAM_BLOCK_SIZE = 128
_CHUNK_ELEMENTS = 2**21  # of a temporary on a CPU
_ACCELERATOR_CHUNK_ELEMENTS = 2**24
_EPSILON = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class LinearHead:
    """A head's weights, with the scale and offset that fit a sample of the model's logits."""

    weight: Tensor  # [vocabulary, hidden], in its stored dtype
    origin: Tensor  # the mean of the unmasked rows of `weight`
    bias: Tensor  # centred and scaled; minus infinity in masked columns
    scale: Tensor
    offset: Tensor


def fit_linear_head(
    weight: Tensor, bias: Tensor, hidden: Tensor, logits: Tensor, mask: Tensor
) -> tuple[LinearHead, Tensor]:
    """Fit the scale and offset to the `logits` of `hidden`. Returns the head, and its centred logits for `hidden`."""
    size = _get_chunk_size(weight)
    chunks = list(zip(weight.split(size), mask.split(size), strict=True))
    sums = (torch.where(kept[:, None], rows, 0).sum(0, keepdim=True, dtype=torch.float32) for rows, kept in chunks)
    origin = concatenate_chunks(sums, len(chunks)).sum(0) / mask.sum()
    bias = centre_logits(bias, mask)
    products = (block @ hidden.T for _, block in iter_vocabulary_blocks(weight, origin))
    predicted = torch.where(mask, concatenate_chunks(products, len(weight)).T + bias, 0)
    scale = (predicted * centre_logits(logits, mask)).sum() / predicted.square().sum()
    scale = torch.where(scale.isfinite() & ((scale - 1).abs() > 1e-3), scale, 1)
    mean_logit = torch.where(mask, logits.float(), 0).sum(1) / mask.sum()
    offset = (mean_logit - scale * (hidden @ origin)).mean()
    return LinearHead(weight, origin, (bias * scale).masked_fill(~mask, -math.inf), scale, offset), scale * predicted


class FactoredHead:
    """The state is [h L, sqrt(V) logsumexp], where L L' is the Gram matrix of the centred weights."""

    name = "factored"

    def __init__(
        self, model: LanguageModel, vocabulary: VocabularyMask, head: LinearHead, pruning: PruningPlan | None
    ) -> None:
        self._model, self.vocabulary, self._head, self._pruning = model, vocabulary, head, pruning
        self.hidden_size = model.info.hidden_size
        self.column_count = LogitFeatures.count_columns(self.hidden_size, 0)
        self._factor = _factorize(_compute_gram_matrix(head, vocabulary.mask)).mul_(head.scale.abs())

    def extract_features(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        head, (hidden, targets) = self._head, collect_hidden_states(self._model, plan, matmul_dtype, self._pruning)
        if not len(hidden):
            return hidden.new_empty(0, self.column_count)
        normalizer = head_logsumexp(hidden * head.scale, head.weight, head.bias, head.origin)
        chunks = zip(hidden.split(_get_chunk_size(hidden)), targets.split(_get_chunk_size(hidden)), strict=True)
        products = (((head.weight[ids] - head.origin) * rows).sum(1).float() for rows, ids in chunks)
        target_logits = head.scale * concatenate_chunks(products, len(targets)) + head.bias[targets]
        root_count = math.sqrt(self.vocabulary.count)
        return LogitFeatures(
            hidden=hidden,
            sketch=hidden[:, :0],
            normalizer=normalizer * root_count,
            surprisal=normalizer - target_logits,
            mean_logit=head.scale * (hidden @ head.origin) + head.offset,
            rounding=normalizer.abs() * root_count * 8 * _EPSILON,
        ).pack()

    def check_predictions(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        head, (hidden, targets) = self._head, collect_hidden_states(self._model, plan, matmul_dtype, self._pruning)
        hidden *= head.scale
        max_logits, predictions = hidden.new_full((len(hidden),), -math.inf), torch.zeros_like(targets)
        for rows, block in iter_vocabulary_blocks(head.weight, head.origin):
            values, indices = linear(hidden, block, head.bias[rows]).max(1)
            predictions = torch.where(values > max_logits, indices + rows.start, predictions)
            max_logits = torch.maximum(max_logits, values)
        return predictions == targets

    def compute_states(self, features: LogitFeatures) -> Tensor:
        states = features.hidden.new_empty(len(features.hidden), self.hidden_size + 1)
        states[:, -1] = features.normalizer
        mean = features.hidden.mean(0)
        for rows, output in zip(features.hidden.split(2048), states.split(2048), strict=True):
            output[:, :-1] = linear(rows - mean, self._factor.T)
        return states

    def compute_weight_rank(self) -> Tensor:
        return compute_effective_ranks([self._factor], center=False)  # the factor has the same singular values

    def count_replay_tokens(self, row_count: int) -> int:
        return 0


def _get_chunk_size(matrix: Tensor) -> int:
    return max(1, (_CHUNK_ELEMENTS if matrix.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS) // matrix.shape[1])


def _compute_gram_matrix(head: LinearHead, mask: Tensor) -> Tensor:
    """Return the Gram matrix of the centred weights. Only its lower triangle is complete."""
    size = len(head.origin)
    gram, step = head.origin.new_zeros(size, size), max(_MIN_GRAM_BLOCK_SIZE, size // 4)
    for rows, block in iter_vocabulary_blocks(head.weight, head.origin):
        columns = block.masked_fill_(~mask[rows, None], 0).T.contiguous()
        for start in range(0, size, step):
            gram[start:, start : start + step] += linear(columns[start:], columns[start : start + step])
    return gram


def _factorize(gram: Tensor) -> Tensor:
    """Return a Cholesky factor. A singular `gram` gets the size of its rounding error added to its diagonal."""
    normalized = to_float64(gram)
    trace = normalized.diagonal().sum()
    normalized /= trace.clamp_min(1e-300)
    factor, error_code = torch.linalg.cholesky_ex(normalized)
    normalized.diagonal().add_(_EPSILON)
    # Both are computed, as reading `error_code` would synchronize.
    factor = torch.where(error_code == 0, factor, torch.linalg.cholesky_ex(normalized).L)
    return factor.mul_(trace.sqrt()).to(gram)
