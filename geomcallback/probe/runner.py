"""Runs windows across the workers, and sends each document's features to the process that owns it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from geomcallback.models.language_model import LanguageModel
from geomcallback.probe.heads.base import HeadStrategy
from geomcallback.probe.transfers import upload_indices
from geomcallback.probe.windows import BatchPlan, Window, concatenate_ranges


@dataclass
class TokenCounter:
    """The forward tokens of a probe so far, over all workers."""

    total: int = 0


@dataclass(frozen=True)
class WindowRunner:
    """Every process must make the same calls."""

    model: LanguageModel
    head: HeadStrategy
    documents: Sequence[np.ndarray]
    bos: int | None
    counter: TokenCounter

    def is_owner(self, document_index: int) -> bool:
        """Return whether this process computes the geometry of that document."""
        return document_index % self.model.distributed.world_size == self.model.distributed.rank

    def plan_batches(self, windows: Sequence[Window]) -> BatchPlan:
        """Return this worker's share of `windows`, and count the tokens of all of them."""
        plan = BatchPlan(self.documents, windows, self.bos, self.model.distributed, self.model.device)
        self.counter.total += plan.token_count + self.head.count_replay_tokens(plan.max_row_count)
        return plan

    def extract_features(self, windows: Sequence[Window], matmul_dtype: torch.dtype) -> dict[int, Tensor]:
        """Return packed features by document index, for those that this process owns, in the order of `windows`.

        The windows of one document must be adjacent.
        """
        plan = self.plan_batches(windows)
        row_counts: Counter[int] = Counter()
        first_rows = []  # of each window, in its document's table
        for window in windows:
            first_rows.append(row_counts[window.document_index])
            row_counts[window.document_index] += window.output_count
        distributed = self.model.distributed
        if distributed.world_size == 1:
            tables = self.head.extract_features(plan, matmul_dtype).split(list(row_counts.values()))
            return dict(zip(row_counts, tables, strict=True))

        # All memory is allocated here, where a failure can still be reported to the other processes.
        def run_and_allocate() -> tuple[Tensor, dict[int, Tensor], Tensor]:
            local = self.head.extract_features(plan, matmul_dtype)
            owned = {i: local.new_empty(count, local.shape[1]) for i, count in row_counts.items() if self.is_owner(i)}
            return local, owned, local.new_empty(max(row_counts.values()), local.shape[1])

        local, owned, scratch = distributed.run_synchronized(run_and_allocate)
        counts = np.array([window.output_count for window in windows])[plan.window_indices]
        document_indices = np.array([window.document_index for window in windows])[plan.window_indices].repeat(counts)
        (table_rows,) = upload_indices(
            [concatenate_ranges(np.array(first_rows)[plan.window_indices], counts)], local.device
        )
        for document_index, row_count in row_counts.items():
            table = owned.get(document_index, scratch[:row_count]).zero_()
            if distributed.is_leader and len(rows := np.flatnonzero(document_indices == document_index)):
                table.index_copy_(0, table_rows[rows[0] : rows[-1] + 1], local[rows[0] : rows[-1] + 1])
            distributed.all_reduce_sum(table)
        return owned
