"""Windows of tokens, and their division into workers' batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from geomcallback.distributed import DistributedContext
from geomcallback.geometry.dimension import find_first_indices
from geomcallback.probe.transfers import upload_indices


@dataclass(frozen=True)
class Window:
    """Tokens `start:end` of a document, run for the states of its last `output_count` positions."""

    document_index: int
    start: int
    end: int
    output_count: int


@dataclass(frozen=True)
class Batch:
    """The input of one forward pass. The other tensors have an entry for each output position."""

    max_output_count: int  # of any window, and at least 1
    ids: Tensor  # [windows, length]
    rows: Tensor
    columns: Tensor  # negative: counted from the window's end
    targets: Tensor  # the next token
    table_rows: Tensor  # the position's row in the worker's results


def build_windows(document_index: int, length: int, span: int, stride: int) -> list[Window]:
    """Return windows of `span` tokens that output each position once. The first outputs all its positions."""
    size = min(span, length)
    ends = [*range(size, length, stride), length]
    return [Window(document_index, end - size, end, end - last) for last, end in zip([0, *ends], ends, strict=False)]


def count_windows(length: int, span: int, stride: int) -> int:
    """Return the number of windows that `build_windows` makes."""
    return 1 + max(0, -(-(length - span) // stride))


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `counts[i]` consecutive integers from each `starts[i]`, in one array."""
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())


def find_output_positions(windows: Sequence[Window]) -> np.ndarray:
    """Return the index in its document of each position that `windows` output."""
    ends, counts = np.array([(window.end, window.output_count) for window in windows]).T
    return concatenate_ranges(ends - counts, counts)


def find_first_occurrences(ids: np.ndarray, span: int) -> np.ndarray:
    """Return the positions whose window of `span` tokens has not occurred earlier."""
    if span >= len(ids):
        return np.arange(len(ids))
    # Equal windows have equal sums of their tokens' hashes, so only few need to be compared.
    hashes = (ids.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
    sums = np.cumsum((hashes ^ hashes >> np.uint64(29)) ** 2)
    keys = sums[span - 1 :] - np.append(np.uint64(0), sums[:-span])
    firsts = find_first_indices(keys, lambda start: ids[start : start + span].tobytes())
    return np.append(np.arange(span - 1), firsts + span - 1)


class BatchPlan:
    """One worker's share of some windows. Every worker gets the same number of batches, as sharding requires.

    Attributes:
        window_indices: The indices of this worker's windows, ascending. Its results have their rows in that order.
        row_count: The number of positions that this worker outputs.
        max_row_count: The largest `row_count` of any worker.
        token_count: The input tokens of all workers' windows.
    """

    def __init__(
        self,
        documents: Sequence[np.ndarray],
        windows: Sequence[Window],
        bos: int | None,
        distributed: DistributedContext,
        device: torch.device,
    ) -> None:
        self._documents, self._windows, self._bos, self._device = documents, windows, bos, device
        self._lengths = np.array([window.end - window.start for window in windows])
        self._counts = np.array([window.output_count for window in windows])
        # A batch is pruned to its largest output count, so windows with equal counts are batched together.
        order = np.lexsort((-self._counts, self._lengths))
        worker_count, workers = distributed.worker_count, np.empty_like(order)
        self._groups = []  # for each length, window indices; ~index is a filler with the tokens of that window
        for group in np.split(order, np.flatnonzero(np.diff(self._lengths[order])) + 1):
            workers[group] = np.arange(len(group)) % worker_count
            padded = np.append(group, np.full(-len(group) % worker_count, ~group[0]))
            self._groups.append(padded[distributed.worker_index :: worker_count])
        local_counts = self._counts * (workers == distributed.worker_index)
        self._first_rows = local_counts.cumsum() - local_counts
        self.window_indices = np.flatnonzero(workers == distributed.worker_index)
        self.row_count = int(local_counts.sum())
        self.max_row_count = int(np.bincount(workers, self._counts).max())
        self.token_count = int((self._lengths + (bos is not None)).sum())

    def iter_batches(self, max_token_count: int) -> Iterator[Batch]:
        """Yield batches of at most `max_token_count` tokens, or of one window."""
        for group in self._groups:
            length = int(self._lengths[max(group[0], ~group[0])])
            for indices in batched(group.tolist(), max(1, max_token_count // length)):
                yield self._build_batch(np.array(indices))

    def _build_batch(self, indices: np.ndarray) -> Batch:
        is_real, indices = indices >= 0, np.maximum(indices, ~indices)
        windows = [(self._documents[(w := self._windows[index]).document_index], w.start, w.end) for index in indices]
        ids = np.stack([document[start:end] for document, start, end in windows])
        if self._bos is not None:
            ids = np.column_stack([np.full(len(ids), self._bos), ids])
        # A document's last position has no next token, and its surprisal is dropped later.
        targets = np.column_stack([ids[:, 1:], [document[min(end, len(document) - 1)] for document, _, end in windows]])
        counts = self._counts[indices] * is_real
        rows, columns = np.repeat(np.arange(len(ids)), counts), concatenate_ranges(-counts, counts)
        arrays = (ids, rows, columns, targets[rows, columns], concatenate_ranges(self._first_rows[indices], counts))
        return Batch(max(1, int(counts.max())), *upload_indices(arrays, self._device))
