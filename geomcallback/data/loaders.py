"""Selects the rows of a data set, a stream or a DataLoader, in an order that no seed, epoch or rank changes.

Call these functions under an active `IsolatedState`.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from geomcallback.data import compat
from geomcallback.errors import TextError

MAX_SAMPLER_LENGTH = 2**20  # indices drawn from a custom sampler, which may be infinite
_MIN_SHARED_LENGTH = 1024
_WORLD_SIZE_ATTRIBUTES = ("num_replicas", "world_size")


def get_dataset(data: object) -> Any:
    """Return the data set of a DataLoader, or else `data`."""
    return compat.unwrap_rank_shard(data.dataset if isinstance(data, DataLoader) else data)


def is_map_style(dataset: object) -> bool:
    """Return whether the rows of `dataset` can be read by index."""
    is_stream = isinstance(dataset, IterableDataset) or compat.is_huggingface_stream(dataset)
    return not is_stream and hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")


def iter_rows(data: object) -> Iterator[object]:
    """Yield the rows of `data`, before collation. A stream is read from a copy.

    Raises:
        TextError: `data` is not iterable, cannot be copied, or fails while it is read.
    """
    dataset = get_dataset(data)
    try:
        if is_map_style(dataset) or (isinstance(data, DataLoader) and not isinstance(dataset, IterableDataset)):
            yield from (dataset[index] for index in select_indices(data))
        elif isinstance(dataset, Iterable):
            yield from _copy_stream(dataset)
        else:
            raise TextError(f"texts must be strings, token ids, paths or a data set, got {type(data).__name__}")
    except TextError:
        raise
    except Exception as error:  # its message may quote the text
        raise TextError(f"reading a row of {type(dataset).__name__} raised {type(error).__name__}") from error


def select_indices(data: Any) -> Sequence[object]:
    """Return the sorted indices that the loader `data` can yield on any rank, or all indices of a data set."""
    if not isinstance(data, DataLoader):
        return range(len(data))
    if data.batch_sampler is not None:
        return _get_sampler_indices(data.batch_sampler, data.dataset)
    indices = _get_sampler_indices(data.sampler, data.dataset)
    # With `batch_size=None` and a batch sampler as `sampler`, the data set takes lists of indices.
    is_batched = isinstance(compat.unwrap_rank_shard(data.sampler), torch_data.BatchSampler)
    return [[index] for index in indices[:MAX_SAMPLER_LENGTH]] if is_batched else indices


def _get_sampler_indices(sampler: Any, dataset: object) -> Sequence[object]:
    sampler = compat.unwrap_rank_shard(sampler)
    match getattr(type(sampler), "__iter__", None):  # a subclass that overrides it is a custom sampler
        case torch_data.BatchSampler.__iter__:
            return _get_sampler_indices(sampler.sampler, dataset)
        case torch_data.SequentialSampler.__iter__ | torch_data.RandomSampler.__iter__:
            return range(len(sampler.data_source))
        case torch_data.DistributedSampler.__iter__:
            return range(len(sampler.dataset))
        case torch_data.SubsetRandomSampler.__iter__:
            return sorted(set(_flatten_indices(sampler.indices)))  # type: ignore[type-var]
        case torch_data.WeightedRandomSampler.__iter__:
            return sampler.weights.nonzero().flatten().tolist()
    indices: set[Any] = set()
    world_size = _get_world_size(sampler)
    for rank in range(world_size):
        sampler_copy = _copy_iterable(sampler, dataset)
        if world_size > 1:
            sampler_copy.rank = rank
        indices.update(islice(_flatten_indices(sampler_copy), MAX_SAMPLER_LENGTH // world_size))
    return sorted(indices)


def _flatten_indices(items: Iterable[object]) -> Iterator[object]:
    values = (item.tolist() if isinstance(item, (torch.Tensor, np.ndarray)) else item for item in items)
    return chain.from_iterable(value if isinstance(value, (list, range)) else [value] for value in values)


def _get_world_size(item: object) -> int:
    """Return the number of ranks among which `item` divides its rows, by the attribute names in common use."""
    attributes = getattr(item, "__dict__", {})
    sizes = (attributes.get(name) for name in _WORLD_SIZE_ATTRIBUTES if "rank" in attributes)
    return next((size for size in sizes if isinstance(size, int)), 1)


def _copy_stream(stream: Iterable[object]) -> Iterable[object]:
    stream_copy = _copy_iterable(stream)
    if compat.is_huggingface_stream(stream_copy):
        stream_copy.set_epoch(0)
        compat.remove_node_split(stream_copy)
    elif _get_world_size(stream_copy) > 1:
        vars(stream_copy).update({name: 1 for name in _WORLD_SIZE_ATTRIBUTES if name in vars(stream_copy)}, rank=0)
    return stream_copy


def _copy_iterable(iterable: object, *shared: object) -> Any:
    """Return a deep copy that shares `shared` and the large arrays, which may be memory-mapped."""
    attributes = getattr(iterable, "__dict__", {}).values()
    candidates = chain(attributes, *(value[:_MIN_SHARED_LENGTH] for value in attributes if isinstance(value, list)))
    arrays = (x for x in candidates if isinstance(x, (np.ndarray, torch.Tensor)) and x.nbytes > _MIN_SHARED_LENGTH)
    try:
        return copy.deepcopy(iterable, {id(item): item for item in chain(arrays, shared)})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise TextError(
            f"cannot deep-copy the iterable {type(iterable).__name__} ({error}), and iterating over the original "
            "would consume it. Pass texts as a list or a map-style data set"
        ) from error
