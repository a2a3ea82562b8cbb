"""Each private attribute in `models/compat.py`, against the installed library."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from geomcallback.models import compat
from tests.models import build_tiny_model


@pytest.fixture
def four_fake_ranks():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    yield
    dist.destroy_process_group()


def test_parameter_and_buffer_dicts_are_live():
    module, replacement = nn.BatchNorm1d(2), torch.ones(2)
    compat.get_parameter_dict(module)["weight"] = compat.get_buffer_dict(module)["running_mean"] = replacement
    assert module.weight is replacement and module.running_mean is replacement


def test_compiled_module_is_found():
    module = nn.Linear(2, 2)
    assert compat.get_compiled_module(torch.compile(module)) is module
    assert compat.get_compiled_module(module) is None
    assert compat.is_dynamo_imported()


def test_dynamo_is_not_imported_by_pytorch_alone():
    program = "from geomcallback.models import compat; assert not compat.is_dynamo_imported()"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_fsdp1_module_and_unsharded_size_are_found(four_fake_ranks):
    module = nn.Linear(5, 7)
    wrapper = FullyShardedDataParallel(module, device_id=torch.device("cpu"))
    assert compat.get_fsdp1_module(wrapper) is module and compat.get_fsdp1_module(module) is None
    assert compat.count_fsdp1_parameters(wrapper) == 42


def test_fsdp2_device_is_found(four_fake_ranks):
    module = fully_shard(nn.Linear(4, 4), mesh=dist.init_device_mesh("cpu", (4,)))
    assert compat.get_fsdp2_device(module).type == "cpu"


def test_mesh_axes_include_those_of_root_and_sibling_views(four_fake_ranks):
    named = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    assert ("pp", 2) in set(compat.iter_mesh_axes(named["dp"]))
    world = dist.init_device_mesh("cpu", (4,), mesh_dim_names=("world",))
    world._unflatten(0, (2, 2), ("batch", "cp"))
    assert ("cp", 2) in set(compat.iter_mesh_axes(world._unflatten(0, (1, 4), ("pp", "fsdp"))["fsdp"]))


def test_attention_attributes_are_those_that_transformers_reads():
    model = build_tiny_model()
    vars(model.config)[compat.ATTENTION_IMPLEMENTATION_ATTRIBUTE] = "eager"
    assert model(torch.tensor([[3, 4]]), output_attentions=True).attentions[0].shape == (1, 2, 2, 2)
    assert compat.supports_sdpa(model)
    assert not compat.supports_sdpa(build_tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=1))
