"""Every use of a private attribute or class of Datasets, Accelerate and Lightning in this package."""

from typing import Any


def is_huggingface_stream(data: object) -> bool:
    """Return whether `data` is a `datasets.IterableDataset`, whose `__getitem__` selects columns, not rows."""
    return hasattr(data, "_ex_iterable")


def has_constant_generators(item: object) -> bool:
    """Return whether `item` is a stage of a Datasets stream, which draws only from copies of its generator.

    That generator defines the data, as in `shuffle(seed).take(count)`: another seed would select training rows.
    """
    return type(item).__module__ == "datasets.iterable_dataset"


def remove_node_split(stream: Any) -> None:
    """Undo `split_dataset_by_node` on a copy of a Datasets stream. There is no public inverse."""
    stream._distributed = None


def unwrap_rank_shard(item: Any) -> Any:
    """Return the sampler or stream of all ranks, if a trainer has wrapped it to select one rank's part."""
    class_names = {cls.__name__ for cls in type(item).__mro__}
    if "DistributedSamplerWrapper" in class_names and hasattr(item.dataset, "_sampler"):  # Lightning
        return item.dataset._sampler
    if class_names & {"BatchSamplerShard", "SkipBatchSampler"}:  # Accelerate
        return unwrap_rank_shard(item.batch_sampler)
    return item.dataset if "IterableDatasetShard" in class_names else item
