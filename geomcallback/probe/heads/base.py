"""The interface of a head strategy, and the backbone pass that two strategies share."""

from typing import Protocol

import torch
from torch import Tensor

from geomcallback.models.language_model import LanguageModel
from geomcallback.models.position_pruning import PruningPlan
from geomcallback.models.precision import get_activation_dtype
from geomcallback.probe.logit_features import LogitFeatures, VocabularyMask
from geomcallback.probe.windows import BatchPlan


class HeadStrategy(Protocol):
    """Methods that take a plan run the model, and return a row for each position that this worker outputs."""

    name: str
    vocabulary: VocabularyMask
    hidden_size: int  # columns of `LogitFeatures.hidden`
    column_count: int  # of packed features

    def extract_features(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        """Return packed `LogitFeatures`."""

    def check_predictions(self, plan: BatchPlan, matmul_dtype: torch.dtype) -> Tensor:
        """Return whether the most likely token is the next one."""

    def compute_states(self, features: LogitFeatures) -> Tensor:
        """Return vectors whose distances are those of the log-probabilities."""

    def compute_weight_rank(self) -> Tensor | None:
        """Return the effective rank of the head's centred weights, if they are known."""

    def count_replay_tokens(self, row_count: int) -> int:
        """Return the forward tokens that `row_count` output positions take beyond their windows."""


def get_logit_row_limit(model: LanguageModel) -> int:
    """Return how many positions' logits may exist at once. On a GPU, a call costs more than its arithmetic."""
    return max(16, (2**25 if model.device.type == "cuda" else 2**23) // model.info.vocab_size)


def collect_hidden_states(
    model: LanguageModel, plan: BatchPlan, matmul_dtype: torch.dtype, pruning: PruningPlan | None
) -> tuple[Tensor, Tensor]:
    """Return the head's input and the next token, at each position that this worker outputs."""
    hidden_size = model.info.hidden_size
    hidden = torch.empty(plan.row_count, hidden_size, dtype=get_activation_dtype(matmul_dtype), device=model.device)
    targets = torch.empty(plan.row_count, dtype=torch.int64, device=model.device)
    # On a CPU, smaller batches slow the matrix products and larger ones exceed the cache. A GPU needs large ones.
    for batch in plan.iter_batches(2048 if model.device.type == "cpu" else 2**24 // hidden_size):
        states = model.compute_hidden_states(batch.ids, batch.max_output_count, matmul_dtype, pruning)
        hidden.index_copy_(0, batch.table_rows, states[batch.rows, batch.columns])
        targets.index_copy_(0, batch.table_rows, batch.targets)
    return hidden, targets
