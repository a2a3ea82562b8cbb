"""The correlation dimension and its two companions, as `docs/method.md` defines them."""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from geomcallback.config import MAX_STATE_COUNT
from geomcallback.errors import NoFitError, NonFiniteError
from geomcallback.geometry.candidate_filters import (
    build_float32_filter,
    build_float64_filter,
    build_sketch_filter,
    can_use_sketch,
)
from geomcallback.geometry.document_batch import DocumentBatch
from geomcallback.geometry.pairs import compute_distances_in_one_scan, recompute_closest_pairs, scan_until_usable
from geomcallback.geometry.slope_fit import FIRST_RANK, compute_fit_table, parse_fit_row
from geomcallback.geometry.slope_fit import DimensionFit as DimensionFit

MIN_STATE_COUNT = 2 * FIRST_RANK + 3  # so that the fit's last rank is above its first
_CPU_BATCH_ELEMENTS = 2**23
_GPU_BATCH_ELEMENTS = 2**27  # holds 8 documents of 2,048 states up to a width of 7,680
_LIST_ELEMENTS_PER_POINT = 512  # the pair lists' memory, in float32 elements


def correlation_dimension(vectors: Tensor | ArrayLike) -> DimensionFit:
    """Fit the correlation dimension of a set of points.

    Args:
        vectors: An [N, D] tensor, array or nested sequence. Exact duplicates are excluded, as are columns that are
            minus infinity in every row.

    Returns:
        The dimension with its standard error, its companions and the closest pairs.

    Raises:
        ValueError: If `vectors` is not a real matrix, or has more than 2^20 distinct rows.
        NonFiniteError: If it holds NaN or any other infinity.
        NoFitError: If it has fewer than 23 distinct rows, or its closest pairs are all equally far apart.
    """
    points = to_matrix(vectors, "vectors")
    if not is_all_finite(points):
        points = points[:, ~points.isneginf().all(0)]
    return fit_rows(points, find_distinct_rows(points))


def fit_rows(points: Tensor, rows: np.ndarray) -> DimensionFit:
    """Fit `rows` of the matrix `points`: `fit_documents` for one document, raising its error."""
    (result,) = fit_documents([points], [rows])
    if isinstance(result, NoFitError):
        raise result
    return result


def fit_documents(states: Sequence[Tensor], rows: Sequence[np.ndarray]) -> list[DimensionFit | NoFitError]:
    """Fit each document alone, in batches that each take one pair scan and one transfer to the host.

    A document that fails one of the scan's checks is fitted again by itself, with finer scans and more transfers.

    Args:
        states: Each document's [positions, width] matrix. Lengths may differ, and rows need not be contiguous.
        rows: The indices of the states to fit in each document.

    Returns:
        For each document its fit, or the error that says why it has none. The error is a `NonFiniteError` if any of
        its states, fitted or not, is not finite.

    Raises:
        ValueError: If the arguments do not match, or a document has more than 2^20 rows to fit.
    """
    _validate_documents(states, rows)
    states = [matrix.detach() for matrix in states]
    results: dict[int, DimensionFit | NoFitError] = {}
    needs_float64: set[int] = set()
    for indices in _iter_batch_indices(states, rows):
        batch = DocumentBatch([states[index] for index in indices], [rows[index] for index in indices])
        for index, (is_usable, is_verified), values in zip(indices, *np.hsplit(_fit_batch(batch), [2]), strict=True):
            if is_usable and is_verified:
                results[index] = parse_fit_row(values, rows[index]) or _build_no_slope_error()
            elif is_usable:
                needs_float64.add(index)
    return [
        results.get(index) or _fit_with_retries(states[index], rows[index], index in needs_float64)
        for index in range(len(states))
    ]


def to_matrix(values: Tensor | ArrayLike, name: str) -> Tensor:
    """Return `values` as a two-dimensional float tensor, sharing memory where possible.

    Raises:
        ValueError: If `values` is empty, complex or not two-dimensional. The message calls it `name`.
    """
    if isinstance(values, (list, tuple)) and values and isinstance(values[0], Tensor):
        values = torch.stack(values)
    matrix = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.require(values, None, ["C", "W"]))
    if matrix.ndim != 2 or matrix.numel() == 0 or matrix.is_complex():
        raise ValueError(
            f"{name} must be real numbers in rows and columns, but has shape {list(matrix.shape)} "
            f"and dtype {matrix.dtype}"
        )
    return matrix if matrix.is_floating_point() else matrix.double()


def is_all_finite(values: Tensor) -> bool:
    """Return whether `values` is non-empty and finite."""
    # By rows, because a reduction over all dimensions would copy a non-contiguous view.
    return values.numel() > 0 and bool((values.amin(-1).isfinite() & values.amax(-1).isfinite()).all())


def find_distinct_rows(points: Tensor) -> np.ndarray:
    """Return the index of each row that equals no earlier row."""
    # Only rows whose bits have the same sum can be equal. Dropping the sign bit makes -0.0 equal 0.0.
    dtype = {2: torch.int16, 4: torch.int32, 8: torch.int64}[points.element_size()]
    keys = points.contiguous().view(dtype).sum(1, dtype=dtype) & torch.iinfo(dtype).max
    return find_first_indices(keys.cpu().numpy(), lambda row: (points[row].cpu().double() + 0.0).numpy().tobytes())


def find_first_indices(keys: np.ndarray, get_content: Callable[[int], bytes]) -> np.ndarray:
    """Return the index of each item whose content is new. Items with equal contents must have equal `keys`."""
    _, groups, group_sizes = np.unique(keys, return_inverse=True, return_counts=True)
    is_first = group_sizes[groups] == 1
    first_indices: dict[bytes, int] = {}
    for index in np.flatnonzero(~is_first).tolist():
        first_indices.setdefault(hashlib.sha256(get_content(index)).digest(), index)
    is_first[list(first_indices.values())] = True
    return np.flatnonzero(is_first)


def _validate_documents(states: Sequence[Tensor], rows: Sequence[np.ndarray]) -> None:
    if len(states) != len(rows):
        raise ValueError(f"rows must have one entry for each of the {len(states)} documents, but has {len(rows)}")
    for matrix, indices in zip(states, rows, strict=True):
        if matrix.ndim != 2 or not matrix.is_floating_point():
            raise ValueError(f"states must be float matrices, but one is {matrix.dtype} of shape {list(matrix.shape)}")
        if len(indices) > MAX_STATE_COUNT:
            raise ValueError(f"{len(indices):,} states are more than the limit of {MAX_STATE_COUNT:,}")
        # On a GPU, an index out of range is a device-side assert, which would end a training run.
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(matrix):
            raise ValueError(f"rows must be from 0 to {len(matrix) - 1}, but span {indices.min()} to {indices.max()}")


def _iter_batch_indices(states: Sequence[Tensor], rows: Sequence[np.ndarray]) -> Iterator[list[int]]:
    """Group the documents that a single float32 scan suits, longest first, in batches of bounded memory."""
    groups: dict[tuple[int, torch.dtype, torch.device], list[int]] = {}
    for index in sorted(range(len(rows)), key=lambda index: -len(rows[index])):
        matrix, point_count = states[index], len(rows[index])
        if point_count >= MIN_STATE_COUNT and matrix.numel() and not can_use_sketch(matrix, point_count):
            groups.setdefault((matrix.shape[1], matrix.dtype, matrix.device), []).append(index)
    for (width, _, device), indices in groups.items():
        limit = _CPU_BATCH_ELEMENTS if device.type == "cpu" else _GPU_BATCH_ELEMENTS
        while indices:
            size = max(1, limit // (len(rows[indices[0]]) * (width + _LIST_ELEMENTS_PER_POINT)))
            yield indices[:size]
            indices = indices[size:]


def _fit_batch(batch: DocumentBatch) -> np.ndarray:
    """Return, for each document, whether its scan was usable, whether it was verified, and its fit's row."""
    distances, is_usable = compute_distances_in_one_scan(batch)
    # A sum that overflows only sends its document to the exact test in `_fit_with_retries`.
    sums = torch.stack([matrix.sum(dtype=torch.promote_types(matrix.dtype, torch.float32)) for matrix in batch.states])
    is_usable &= sums.isfinite()[:, None].to(is_usable.device)
    return torch.cat([is_usable, distances.exact_counts > 0, compute_fit_table(batch, distances)], dim=1).cpu().numpy()


def _fit_with_retries(states: Tensor, rows: np.ndarray, needs_float64: bool) -> DimensionFit | NoFitError:
    """Try each candidate filter, each finer and slower than the last, until one verifies the closest pairs."""
    if not is_all_finite(states):
        return NonFiniteError("the values are not all finite: they hold NaN or infinity")
    if len(rows) < MIN_STATE_COUNT:
        return NoFitError(f"too few distinct states: {len(rows)}, where a fit needs at least {MIN_STATE_COUNT}")
    batch = DocumentBatch([states], [rows])
    coarse_filters = () if needs_float64 else (build_sketch_filter, build_float32_filter)
    for build_filter in (*coarse_filters, build_float64_filter):
        if (filtered := build_filter(batch)) is None:
            continue
        scan, candidate_filter = scan_until_usable(batch, filtered[0]), filtered[1]
        del filtered  # frees the points before the next filter copies them
        if scan is not None:
            distances, _ = recompute_closest_pairs(batch, candidate_filter, scan)
            if distances.exact_counts:
                values = compute_fit_table(batch, distances)[0].cpu().numpy()
                return parse_fit_row(values, rows) or _build_no_slope_error()
    return _build_no_slope_error()


def _build_no_slope_error() -> NoFitError:
    return NoFitError("the closest states coincide or are all equally far apart, so no slope exists")
