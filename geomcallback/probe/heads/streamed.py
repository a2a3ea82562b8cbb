"""The strategy for a head that is not linear, or whose weights cannot be read."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from geomcallback.models.language_model import LanguageModel
from geomcallback.models.position_pruning import PruningPlan
from geomcallback.probe.heads.base import collect_hidden_states, get_logit_row_limit
from geomcallback.probe.logit_features import LogitFeatures, LogitSketch, VocabularyMask, view_sketch_states
from geomcallback.probe.windows import BatchPlan
from geomkernels import concatenate_chunks


class StreamedHead:
    """Stores hidden states, then passes them through the model's own head in chunks, and sketches the logits."""

    name = "streamed"

    def __init__(
        self, model: LanguageModel, vocabulary: VocabularyMask, document_length: int, pruning: PruningPlan | None
    ) -> None:
        self._model, self.vocabulary, self._pruning = model, vocabulary, pruning
        self._sketch = LogitSketch(vocabulary, document_length)
        self._chunk_size = get_logit_row_limit(model)
        self.hidden_size = model.info.hidden_size
        self.column_count = LogitFeatures.count_columns(self.hidden_size, self._sketch.size)

    def extract_features(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        chunks = self._iter_chunks(plan, matmul_dtype)
        parts = (self._sketch.extract_features(*chunk, dtype=chunk[2].dtype) for chunk in chunks)
        return concatenate_chunks(parts, plan.row_count)

    def check_predictions(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        parts = (logits.argmax(1) == targets for logits, targets, _ in self._iter_chunks(plan, matmul_dtype))
        return concatenate_chunks(parts, plan.row_count)

    def compute_states(self, features: LogitFeatures) -> Tensor:
        return view_sketch_states(features)

    def compute_weight_rank(self) -> None:
        return None

    def count_replay_tokens(self, row_count: int) -> int:
        return math.ceil(row_count / self._chunk_size) * self._model.placeholder_ids.numel()

    def _iter_chunks(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield logits, next tokens and hidden states."""
        hidden, targets = collect_hidden_states(self._model, plan, matmul_dtype, self._pruning)
        # A worker that has no rows left still makes each call, which the other shards wait for.
        for start in range(0, plan.max_row_count, self._chunk_size):
            chunk = hidden[start : start + self._chunk_size]
            logits = self._model.compute_logits_from_hidden(
                chunk if len(chunk) else hidden.new_zeros(1, self.hidden_size)
            )
            yield logits[: len(chunk)], targets[start : start + len(chunk)], chunk
