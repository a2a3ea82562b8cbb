"""Readable recurrences: the positions whose states are close, with the text at each."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from geomcallback.geometry.records import Excerpt, Recurrence
from geomkernels import concatenate_chunks, force_float32_matmul

Decode = Callable[[Iterable[int]], str]
_TOKENS_BEFORE, _TOKENS_AFTER = 12, 4  # in an excerpt
_MAX_MAP_POINT_COUNT, _MAP_AXIS_COUNT = 1000, 16
_CHUNK_ROWS = 1024


@dataclass(frozen=True)
class StateMap:
    """Evenly spaced states on their principal axes.

    Attributes:
        coordinates: [points, axes].
        positions: Each point's position in its document.
        labels: Each point's token.
    """

    coordinates: np.ndarray
    positions: np.ndarray
    labels: tuple[str, ...]


def build_recurrences(
    pairs: np.ndarray, distances: np.ndarray, ids: np.ndarray, decode: Decode
) -> tuple[Recurrence, ...]:
    """Return each of `pairs` [k, 2] of positions with its distance, and with excerpts of the token `ids` there."""

    def build_excerpt(position: int) -> Excerpt:
        end = position + 1
        return Excerpt(
            position, decode(ids[max(0, end - _TOKENS_BEFORE) : end]), decode(ids[end : end + _TOKENS_AFTER])
        )

    return tuple(
        Recurrence(build_excerpt(first), build_excerpt(second), distance)
        for (first, second), distance in zip(pairs.tolist(), distances.tolist(), strict=True)
    )


def nearest_neighbours(states: Tensor, position: int, count: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """Find the states that are nearest to one state.

    Args:
        states: [positions, width].
        position: The row whose neighbours to find.
        count: The maximum number of neighbours.

    Returns:
        The neighbours' row indices and their Euclidean distances, nearest first.

    Raises:
        IndexError: If `position` is not a row of `states`.
    """
    if not 0 <= position < len(states):
        raise IndexError(f"position {position} is outside the document's {len(states)} tokens")
    states = states.detach()
    origin = states[position].to(torch.promote_types(states.dtype, torch.float32))
    distances = concatenate_chunks(((chunk - origin).norm(dim=1) for chunk in states.split(_CHUNK_ROWS)), len(states))
    distances[position] = torch.inf
    nearest = distances.topk(min(count, len(states) - 1), largest=False)
    return nearest.indices.cpu().numpy(), nearest.values.cpu().numpy()


def build_state_map(states: Tensor, ids: np.ndarray, decode: Decode) -> StateMap:
    """Project at most 1,000 of `states` on at most 16 principal axes, and label them with their token `ids`."""
    step = -(-len(states) // _MAX_MAP_POINT_COUNT)
    positions = np.arange(0, len(states), step)
    sample = states[::step].to(states.device if states.is_cuda else "cpu", torch.float32)
    sample = sample - sample.mean(0)
    with force_float32_matmul(sample.device):  # the smaller Gram matrix gives the same axes
        if len(sample) <= sample.shape[1]:
            eigenvalues, eigenvectors = torch.linalg.eigh(sample @ sample.T)
            coordinates = (eigenvectors * eigenvalues.clamp_min(0).sqrt())[:, -_MAP_AXIS_COUNT:]
        else:
            coordinates = sample @ torch.linalg.eigh(sample.T @ sample).eigenvectors[:, -_MAP_AXIS_COUNT:]
    tokens = ids[positions].tolist()
    labels = {token: decode([token]) for token in set(tokens)}
    return StateMap(coordinates.flip(1).cpu().numpy(), positions, tuple(labels[token] for token in tokens))
