"""The strategy for a model with no head module, or whose logits need more than the head's input."""

from collections.abc import Iterator

import torch
from torch import Tensor

from geomcallback.models.language_model import LanguageModel
from geomcallback.models.precision import get_activation_dtype
from geomcallback.probe.heads.base import get_logit_row_limit
from geomcallback.probe.logit_features import LogitFeatures, LogitSketch, VocabularyMask, view_sketch_states
from geomcallback.probe.windows import Batch, BatchPlan


class OpaqueHead:
    """Sketches whatever logits the model returns, a few windows at a time."""

    name = "opaque"
    hidden_size = 0

    def __init__(self, model: LanguageModel, vocabulary: VocabularyMask, document_length: int) -> None:
        self._model, self.vocabulary = model, vocabulary
        self._sketch = LogitSketch(vocabulary, document_length)
        self.column_count = LogitFeatures.count_columns(0, self._sketch.size)

    def extract_features(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        dtype = get_activation_dtype(matmul_dtype)
        table = torch.empty(plan.row_count, self.column_count, dtype=dtype, device=self._model.device)
        for batch, logits in self._iter_logits(plan, matmul_dtype):
            table.index_copy_(0, batch.table_rows, self._sketch.extract_features(logits, batch.targets, dtype=dtype))
        return table

    def check_predictions(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        is_correct = torch.empty(plan.row_count, dtype=torch.bool, device=self._model.device)
        for batch, logits in self._iter_logits(plan, matmul_dtype):
            is_correct.index_copy_(0, batch.table_rows, logits.argmax(1) == batch.targets)
        return is_correct

    def compute_states(self, features: LogitFeatures) -> Tensor:
        return view_sketch_states(features)

    def compute_weight_rank(self) -> None:
        return None

    def count_replay_tokens(self, row_count: int) -> int:
        return 0

    def _iter_logits(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Iterator[tuple[Batch, Tensor]]:
        for batch in plan.iter_batches(get_logit_row_limit(self._model)):
            yield batch, self._model.compute_logits(batch.ids, matmul_dtype)[batch.rows, batch.columns]
