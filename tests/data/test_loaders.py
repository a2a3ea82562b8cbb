import pickle
import random

import datasets
import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from datasets.distributed import split_dataset_by_node
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils import data
from torch.utils.data import DataLoader

from geomcallback import TextError
from geomcallback.data.rows import EvaluationData, find_max_row_length
from tests.data.helpers import read_ids

ROWS = torch.arange(3, 3 + 40 * 60).view(40, 60)
HELD_OUT = list(range(30, 40))
MODULE_GENERATOR = np.random.default_rng(5)


def read_evaluation_ids(rows, documents=2):
    return read_ids(EvaluationData(rows), tokenizer=False, documents=documents)


class ShardedSampler(data.Sampler):
    def __init__(self, rank, world_size, seed):
        self.rank, self.world_size, self.generator, self.epoch = rank, world_size, random.Random(seed), seed

    def __iter__(self):
        self.epoch += 1
        indices = HELD_OUT[self.rank :: self.world_size]
        return iter(self.generator.sample(indices, len(indices)))


class InfiniteBatchSampler:
    def __iter__(self):
        while True:
            yield np.random.choice(HELD_OUT, 4096)


def build_random_subset(seed):
    return data.SubsetRandomSampler(HELD_OUT[::-1], torch.Generator().manual_seed(seed))


def build_distributed_loader(seed):
    subset = data.Subset(ROWS, HELD_OUT)
    sampler = data.DistributedSampler(subset, seed + 1, seed, seed=seed)
    sampler.set_epoch(seed)
    return DataLoader(subset, 4, sampler=sampler)


LOADERS = {
    "subset sampler": lambda seed: DataLoader(ROWS, 4, sampler=build_random_subset(seed)),
    "list": lambda seed: DataLoader(ROWS, 4, sampler=HELD_OUT),
    "shuffle": lambda seed: DataLoader(ROWS[30:], 4, shuffle=True, generator=torch.Generator().manual_seed(seed)),
    "weighted": lambda seed: DataLoader(ROWS, 4, sampler=data.WeightedRandomSampler([0] * 30 + [1] * 10, 10)),
    "batch sampler": lambda seed: DataLoader(ROWS, batch_sampler=data.BatchSampler(build_random_subset(seed), 3, True)),
    "list of batches": lambda seed: DataLoader(ROWS, batch_sampler=[HELD_OUT[5:], HELD_OUT[:5]]),
    "batched indexing": lambda seed: DataLoader(ROWS, None, sampler=data.BatchSampler(HELD_OUT, 3, False)),
    "infinite": lambda seed: DataLoader(ROWS, batch_sampler=InfiniteBatchSampler()),
    "custom": lambda seed: DataLoader(ROWS, 4, sampler=ShardedSampler(seed, seed + 1, seed)),
    "distributed": build_distributed_loader,
    "lightning": lambda seed: DataLoader(
        ROWS, 4, sampler=DistributedSamplerWrapper(build_random_subset(seed), num_replicas=seed + 1, rank=seed)
    ),
    "accelerate": lambda seed: prepare_data_loader(
        DataLoader(ROWS, 2, sampler=build_random_subset(seed)), num_processes=seed + 1, process_index=seed
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_loader_rows_follow_sampler_for_any_seed_epoch_and_rank(name):
    for seed in (0, 2):
        torch.manual_seed(seed)
        assert read_evaluation_ids(LOADERS[name](seed), 3) == ROWS[30:].view(2, 300).tolist()


class RandomRows(data.Dataset):
    """Draws from every kind of generator, and counts its reads."""

    def __init__(self, seed):
        self.generators = [random.Random(seed), np.random.RandomState(seed), torch.Generator().manual_seed(seed)]
        self.read_count, self.visited, self.epoch = 0, [], seed

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.read_count += 1
        self.visited.append(index)
        python, numpy, pytorch = self.generators
        draws = [python.random(), numpy.rand(), torch.rand(1, generator=pytorch), MODULE_GENERATOR.random()]
        draws += [random.random(), np.random.rand(), torch.rand(1)]
        offset = int(1000 * sum(map(float, draws))) + self.epoch
        return ROWS[index, : 50 + offset % 11] + offset


class RandomStream(data.IterableDataset):
    def __init__(self, seed):
        self.rows, self.position = RandomRows(seed), 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.rows[self.position % 40]


def dump_state(dataset):
    rows = getattr(dataset, "rows", dataset)
    python, numpy, pytorch = rows.generators
    generators = (python, numpy, MODULE_GENERATOR, random.getstate(), np.random.get_state())
    tensors = (pytorch.get_state().tolist(), torch.get_rng_state().tolist())
    return pickle.dumps((generators, tensors, rows.read_count, rows.visited, rows.epoch, vars(dataset).get("position")))


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, DataLoader], ids=["bare", "loader"])
@pytest.mark.parametrize("dataset_class", [RandomRows, RandomStream])
def test_random_data_gives_fixed_ids_and_keeps_its_state(dataset_class, wrap):
    results = []
    for seed in (1, 2):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        MODULE_GENERATOR.random()
        dataset = dataset_class(seed)
        state = dump_state(dataset)
        results.append((read_evaluation_ids(wrap(dataset)), find_max_row_length(wrap(dataset), None)))
        assert dump_state(dataset) == state
    assert results[0] == results[1] and results[0][1] == (60 if dataset_class is RandomRows else None)


def test_nested_dataset_and_closure_keep_their_generators():
    inner, generator = RandomRows(1), random.Random(3)
    state = (dump_state(inner), generator.getstate())
    rows = data.ConcatDataset([data.Subset(inner, range(40))])
    assert find_max_row_length(rows, lambda batch: batch[0][: 7 + int(generator.random())]) == 7
    assert (dump_state(inner), generator.getstate()) == state


def test_generator_in_slot_is_restored():
    class Rows:
        __slots__ = ("generator",)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return ROWS[self.generator.randrange(40)]

    rows = Rows()
    rows.generator = random.Random(1)
    assert find_max_row_length(rows, None) == 60 and rows.generator.getstate() == random.Random(1).getstate()


def test_huggingface_stream_keeps_its_split_for_any_epoch_and_rank():
    stream = datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}).to_iterable_dataset(4).shuffle(seed=7)
    expected = torch.tensor([row["input_ids"] for row in stream.take(10)]).view(2, 300).tolist()
    shard = split_dataset_by_node(stream, rank=1, world_size=2)
    shard.set_epoch(3)
    assert read_evaluation_ids(stream.take(10)) == read_evaluation_ids(shard) == expected
    assert shard.epoch == 3


def test_accelerate_stream_shard_is_unwrapped():
    loader = prepare_data_loader(DataLoader(RandomStream(0), 2), num_processes=2, process_index=1)
    assert read_evaluation_ids(loader) == read_evaluation_ids(RandomStream(0))


def test_stream_that_cannot_be_copied_is_not_consumed():
    stream = RandomStream(0)
    stream.source = (row for row in ROWS)
    for rows in (stream, stream.source):
        with pytest.raises(TextError, match="would consume it"):
            read_evaluation_ids(rows)
    assert len(list(stream.source)) == 40


def test_max_row_length_is_that_of_collated_unmasked_rows():
    rows = [{"text": "a" * length} for length in range(1, 50)]

    def collate(batch):
        mask = torch.tensor([[index < min(len(row["text"]), 32) for index in range(64)] for row in batch])
        return {"input_ids": torch.ones(len(batch), 64, dtype=torch.int64), "attention_mask": mask}

    assert find_max_row_length(rows, collate) == find_max_row_length(DataLoader(rows, collate_fn=collate), None) == 32
    assert find_max_row_length(DataLoader(rows, sampler=range(9), collate_fn=collate), None) == 9
    assert find_max_row_length(DataLoader(data.TensorDataset(ROWS, ROWS), 4), None) == 60
    assert find_max_row_length(ROWS, lambda batch: torch.stack(batch, 1)) == 60
    assert [find_max_row_length(unreadable, None) for unreadable in (rows, [], None)] == [None] * 3
