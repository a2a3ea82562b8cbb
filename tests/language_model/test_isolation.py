"""A probe restores whatever a forward pass writes."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from geomcallback import measure
from tests.models import GruLanguageModel, generate_markov_ids

TEXTS = [generate_markov_ids(256)]
WRITES = {
    "method": lambda model: model.memory.add_(1),
    "view": lambda model: model.memory[5:].view(-1).zero_(),
    "setitem": lambda model: model.memory.__setitem__(3, 7),
    "data": lambda model: model.memory.data.mul_(2),
    "assign data": lambda model: setattr(model.memory, "data", torch.zeros(2)),
    "assign attribute": lambda model: setattr(model, "memory", torch.zeros(2)),
    "out": lambda model: torch.neg(model.memory[:9] + 1, out=model.memory[:9]),
    "inplace": lambda model: functional.relu(model.memory, inplace=True),
    "foreach": lambda model: torch._foreach_add_([model.memory], 1),
    "aten": lambda model: torch.ops.aten.add_.Tensor(model.memory, 1),
}


@pytest.mark.parametrize("size", [100, 2**22 + 1])
@pytest.mark.parametrize("write", WRITES)
def test_written_buffer_is_restored(write, size):
    model = GruLanguageModel(after=lambda logits, ids: (WRITES[write](model), logits)[1])
    model.register_buffer("memory", torch.randn(size))
    buffer, expected, address = model.memory, model.memory.clone(), model.memory.data_ptr()
    measure(model, TEXTS)
    assert model.memory is buffer and buffer.data_ptr() == address and torch.equal(buffer, expected)


def test_large_buffer_that_is_only_read_is_not_copied():
    model = GruLanguageModel(after=lambda logits, ids: logits + model.memory[0])
    model.register_buffer("memory", torch.zeros(2**22 + 1))
    with torch.profiler.profile(record_shapes=True) as profile:
        measure(model, TEXTS)
    assert not [
        event for event in profile.events() if event.name == "aten::copy_" and [2**22 + 1] in event.input_shapes
    ]


def test_embedding_rows_that_a_lookup_rescales_are_restored():
    model = GruLanguageModel()
    model.embed = nn.Embedding(*model.embed.weight.shape, max_norm=1)
    expected = model.embed.weight.clone()
    measure(model, TEXTS)
    assert torch.equal(model.embed.weight, expected)
