"""The pair scan in PyTorch: by binning on a CPU, and by sorting on other devices.

Like the Triton kernel's launcher, both return three tensors whose first dimension is the document: the cumulative
counts at each edge; the listed squared distances, unsorted and padded with infinity; and each listed pair's flat
index, `first * max_point_count + second`.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from geomkernels.chunks import concatenate_chunks
from geomkernels.matmul import linear

# Bin i holds the pairs below edge i. The last two hold the pairs beyond the last edge, and entries that are no pair.
BIN_COUNT = 256
EDGE_COUNT = BIN_COUNT - 2
_CPU_TILE_ROWS, _CPU_TILE_COLUMNS = 256, 1024  # 1 MB of float32 stays in cache between the product and the count
_DEVICE_TILE_ELEMENTS = 2**22  # sorting takes about 32 bytes for each


class PairBins(NamedTuple):
    """Edge i of a document is the float32 whose bits are `base + (i << shift)`."""

    base: Tensor  # int32 [documents]
    shift: Tensor  # int32 [documents]
    edges: Tensor  # float32 [documents, EDGE_COUNT]


def scan_by_binning(points: Tensor, lengths: Tensor, bins: PairBins, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scan one document at a time, in tiles that stay in cache."""
    max_point_count = points.shape[1]
    counts = torch.zeros(len(points), BIN_COUNT, dtype=torch.int64, device="cpu")
    listed = np.full((len(points), capacity), np.inf, dtype=np.float32)
    flat_indices = np.zeros((len(points), capacity), dtype=np.int64)
    # Added to a tile on the diagonal, this moves the entries that are no pair beyond the last edge.
    diagonal_mask = points.new_full((min(_CPU_TILE_ROWS, max_point_count),) * 2, math.inf).tril_()
    max_listed_count = 1
    documents = zip(lengths.tolist(), bins.base.tolist(), bins.shift.tolist(), strict=True)
    for index, (length, base, shift) in enumerate(documents):
        document, listed_count = points[index, :length], 0
        norms = _compute_squared_norms(document)
        lowest, highest = base - (1 << shift), min(base + (EDGE_COUNT - 1 << shift), 2**31 - 1)
        for row_start in range(0, length, _CPU_TILE_ROWS):
            rows = slice(row_start, row_start + _CPU_TILE_ROWS)
            scaled_rows = -2 * document[rows]
            for column_start in range(row_start, length, _CPU_TILE_COLUMNS):
                columns = slice(column_start, column_start + _CPU_TILE_COLUMNS)
                tile = linear(scaled_rows, document[columns], norms[columns]).add_(norms[rows, None]).float()
                if column_start == row_start:
                    tile[:, : len(tile)] += diagonal_mask[: len(tile), : len(tile)]
                bits = tile.view(torch.int32)
                if listed_count < capacity:
                    # NumPy finds rare entries six times as fast as PyTorch.
                    close_indices = np.flatnonzero(bits.numpy() < base)[: capacity - listed_count]
                    row, column = np.divmod(close_indices, tile.shape[1])
                    output = index, slice(listed_count, listed_count + len(row))
                    listed[output] = tile.numpy()[row, column].clip(0)
                    flat_indices[output] = (row + row_start) * max_point_count + column + column_start
                    listed_count += len(row)
                bin_indices = bits.clamp_(lowest, highest).sub_(lowest).bitwise_right_shift_(shift).to(torch.uint8)
                counts[index] += torch.bincount(bin_indices.view(-1), minlength=BIN_COUNT)
        max_listed_count = max(max_listed_count, listed_count)
    return (
        counts[:, :EDGE_COUNT].cumsum(1),
        torch.from_numpy(listed[:, :max_listed_count]),
        torch.from_numpy(flat_indices[:, :max_listed_count]),
    )


def scan_by_sorting(points: Tensor, lengths: Tensor, bins: PairBins, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scan all documents at once. Unlike `bincount` and `nonzero`, a sort needs no host synchronization."""
    document_count, max_point_count, _ = points.shape
    tile_size = max(64, math.isqrt(_DEVICE_TILE_ELEMENTS // document_count))
    norms = _compute_squared_norms(points.flatten(0, 1)).view(document_count, max_point_count)
    indices = torch.arange(max_point_count, device=points.device)
    column_norms = norms.masked_fill(indices >= lengths[:, None], math.inf)
    counts = torch.zeros_like(bins.edges, dtype=torch.int64)
    listed, flat_indices = bins.edges[:, :0], counts[:, :0]
    for row_start in range(0, max_point_count, tile_size):
        rows = slice(row_start, row_start + tile_size)
        for column_start in range(row_start, max_point_count, tile_size):
            columns = slice(column_start, column_start + tile_size)
            tile = torch.baddbmm(column_norms[:, None, columns], points[:, rows], points[:, columns].mT, alpha=-2)
            tile = tile.add_(norms[:, rows, None]).float().clamp_min_(0)
            values, order = tile.masked_fill_(indices[rows, None] >= indices[columns], math.inf).flatten(1).sort(dim=1)
            counts += torch.searchsorted(values, bins.edges)
            order, column_count = order[:, :capacity], tile.shape[2]
            tile_indices = (order // column_count + row_start) * max_point_count + order % column_count + column_start
            candidates = torch.cat([listed, values[:, :capacity]], dim=1)
            listed, order = candidates.topk(min(capacity, candidates.shape[1]), dim=1, largest=False, sorted=False)
            flat_indices = torch.cat([flat_indices, tile_indices], dim=1).gather(1, order)
    return counts, torch.where(listed < bins.edges[:, :1], listed, math.inf), flat_indices


def _compute_squared_norms(points: Tensor) -> Tensor:
    limit = _CPU_TILE_ROWS * _CPU_TILE_COLUMNS if points.is_cpu else _DEVICE_TILE_ELEMENTS
    chunks = points.split(max(1, limit // points.shape[1]))
    return concatenate_chunks((chunk.square().sum(1) for chunk in chunks), len(points))
