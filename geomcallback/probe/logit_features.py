"""From logits to short vectors that have the distances of their log-probabilities."""

import math
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

from geomcallback.geometry.count_sketch import apply_count_sketch, generate_sketch_signs
from geomcallback.models.logits import estimate_epsilon

_SCALAR_COLUMN_COUNT = 4
# The spacing of floats averages 0.74 epsilon of a value, and a rounding error is uniform within it.
_ROUNDING_FACTOR = 0.74 / math.sqrt(12)


@dataclass(frozen=True)
class LogitFeatures:
    """What is kept of each position's logits. `hidden` or `sketch` may have no columns."""

    hidden: Tensor  # [positions, hidden size], the head's input
    sketch: Tensor  # [positions, sketch size], the count sketch of the centred logits
    normalizer: Tensor  # sqrt(vocabulary size) * logsumexp(centred logits)
    surprisal: Tensor
    mean_logit: Tensor
    rounding: Tensor  # the expected norm of the logits' rounding error

    def pack(self) -> Tensor:
        """Return the features as one table, with a row for each position."""
        return torch.column_stack([getattr(self, column.name) for column in fields(self)])

    @classmethod
    def unpack(cls, table: Tensor, hidden_size: int) -> "LogitFeatures":
        """Return views of a table that `pack` made."""
        scalars = table[:, -_SCALAR_COLUMN_COUNT:].unbind(1)
        return cls(table[:, :hidden_size], table[:, hidden_size:-_SCALAR_COLUMN_COUNT], *scalars)

    @staticmethod
    def count_columns(hidden_size: int, sketch_size: int) -> int:
        return hidden_size + sketch_size + _SCALAR_COLUMN_COUNT


@dataclass(frozen=True)
class VocabularyMask:
    """The columns of the logits that are not always minus infinity."""

    mask: Tensor
    count: int


class LogitSketch:
    """Reduces the vocabulary to `size` columns with fixed random signs. Exact if the vocabulary is no larger."""

    def __init__(self, vocabulary: VocabularyMask, document_length: int) -> None:
        # Short documents can afford a wider sketch, and need it most. 4,096 columns give an error of at most 0.7%.
        self.size = min(vocabulary.count, max(4096, min(16384, 2**25 // document_length)))
        self._mask, self._count = vocabulary.mask, vocabulary.count

    @cached_property
    def _signs(self) -> Tensor:
        return generate_sketch_signs(self._count, self._mask.device)

    @cached_property
    def _columns(self) -> Tensor:
        return (~self._mask).byte().argsort(stable=True)[: self._count]  # `nonzero` would synchronize

    def extract_features(
        self, logits: Tensor, targets: Tensor, hidden: Tensor | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return packed `LogitFeatures` in `dtype`, for [positions, vocabulary] `logits` and each next token."""
        if not len(logits):
            hidden_size = 0 if hidden is None else hidden.shape[1]
            return logits.new_empty(0, LogitFeatures.count_columns(hidden_size, self.size), dtype=dtype)
        epsilon = estimate_epsilon(logits).clamp_min(torch.finfo(dtype).eps)
        logits = logits.to(torch.promote_types(logits.dtype, dtype))
        unmasked = logits if self._count == len(self._mask) else logits.index_select(1, self._columns)
        mean = unmasked.mean(1, keepdim=True)
        centred = (unmasked - mean).to(dtype)
        normalizer = centred.logsumexp(1)
        sketch = apply_count_sketch(centred, self._signs, self.size)
        return LogitFeatures(
            hidden=sketch[:, :0] if hidden is None else hidden,
            sketch=sketch,
            normalizer=normalizer * math.sqrt(self._count),
            surprisal=normalizer - (logits.gather(1, targets[:, None]) - mean)[:, 0].to(dtype),
            mean_logit=mean[:, 0].to(dtype),
            rounding=torch.linalg.vector_norm(unmasked, dim=1).to(dtype) * epsilon * _ROUNDING_FACTOR,
        ).pack()


def view_sketch_states(features: LogitFeatures) -> Tensor:
    """Return the states of unpacked features: the sketch and the next column of its table, the normalizer."""
    row_count, sketch_size = features.sketch.shape
    return features.sketch.as_strided((row_count, sketch_size + 1), features.sketch.stride())
