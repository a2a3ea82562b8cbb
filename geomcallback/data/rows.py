"""A trainer's data: its evaluation rows, and the length of its training rows."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate, default_convert

from geomcallback.data.content import extract_row_content
from geomcallback.data.isolation import IsolatedState
from geomcallback.data.loaders import MAX_SAMPLER_LENGTH, get_dataset, is_map_style, select_indices

logger = logging.getLogger("geomcallback")

type Collator = Callable[[list[Any]], object]

_LENGTH_SAMPLE_SIZE = 256


@dataclass(frozen=True)
class EvaluationData:
    """A trainer's evaluation data. Its rows are joined into documents, whatever their length.

    Attributes:
        rows: A data set, a stream, a DataLoader, or any other value of `texts`.
        collate: Converts a list of raw rows to a batch of token ids. Default: that of the DataLoader.
    """

    rows: object
    collate: Collator | None = None


def get_collator(data: object, collate: Collator | None) -> Collator | None:
    """Return `collate`, or else the collator of the loader `data`. PyTorch's defaults tokenize nothing: None."""
    if isinstance(data, DataLoader):
        collate = data.collate_fn if collate is None else collate
        if collate is data.collate_fn and data.batch_sampler is None and collate not in (None, default_convert):
            return lambda rows: data.collate_fn(rows[0])  # without batching, it takes one row
    return None if collate in (default_collate, default_convert) else collate


def find_max_row_length(data: object, collate: Collator | None = None) -> int | None:
    """Return the length in tokens of the longest of 256 fixed rows, after collation and without masked padding.

    The sample does not depend on the seed, the epoch or the rank. No generator or attribute of `data` changes.

    Args:
        data: A map-style training data set, or a DataLoader over one.
        collate: The trainer's collator. Default: that of the DataLoader.

    Returns:
        The length, or None if `data` is a stream or its rows cannot be converted to token ids.
    """
    dataset, collate = get_dataset(data), get_collator(data, collate)
    if not is_map_style(dataset):
        return None
    try:
        with IsolatedState(dataset, collate, data).activate():
            # A prefix of a longer sampler would depend on its seed.
            indices = select_indices(data if len(dataset) <= MAX_SAMPLER_LENGTH else dataset)
            sample = random.Random(0).sample(indices, min(len(indices), _LENGTH_SAMPLE_SIZE))
            return max(_get_row_length(dataset[index], collate) for index in sample) or None
    except Exception as error:
        logger.debug("cannot read the training rows: %s", type(error).__name__)
        return None


def _get_row_length(row: object, collate: Collator | None) -> int:
    if collate is not None:
        try:
            lengths = _get_sequence_lengths(collate([row]))
            return len(lengths) if max(lengths) == 1 else max(lengths)  # the former is a [length, 1] batch
        except Exception as error:  # it may need a full batch, or columns that the trainer removes
            logger.debug("cannot collate a training row: %s", type(error).__name__)
    return max(_get_sequence_lengths(row), default=0)


def _get_sequence_lengths(row: object) -> list[int]:
    return [len(ids) for ids in extract_row_content(row, None, use_labels=False) if isinstance(ids, np.ndarray)]
