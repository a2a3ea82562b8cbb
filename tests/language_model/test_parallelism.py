import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from geomcallback import UnsupportedModelError
from geomcallback.distributed import DistributedContext
from geomcallback.models.language_model import inspect_model
from geomcallback.models.parallelism import validate_parallelism
from tests.models import build_tiny_model


def test_jobs_pass_on_two_processes():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += ["--nproc-per-node=2", "-m", "tests.language_model.jobs"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
    output = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, **options).stdout
    assert output.count(" passed") == 2, output[-9000:]


@pytest.mark.parametrize(("pp", "cp", "cause"), [(2, 1, "pipeline"), (1, 2, "context")])
def test_guard_sees_axes_of_unflattened_world_mesh(pp, cp, cause):
    """torchtitan derives its meshes this way, and folds context parallelism into the FSDP axis."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    try:
        world = dist.init_device_mesh("cpu", (4,), mesh_dim_names=("world",))
        world._unflatten(0, (pp, 2, cp), ("pp", "batch", "cp"))
        model = fully_shard(build_tiny_model(), mesh=world._unflatten(0, (pp, 2 * cp), ("pp", "fsdp"))["fsdp"])
        with pytest.raises(UnsupportedModelError, match=f"of size 2, and {cause} parallelism"):
            validate_parallelism(model, DistributedContext())
    finally:
        dist.destroy_process_group()


def test_object_collectives_run_on_models_device(monkeypatch):
    """NCCL serializes objects to the current device, which the program may never have set."""
    current_devices = [None]

    @contextmanager
    def select_device(device):
        current_devices.append(device)
        yield
        current_devices.pop()

    def gather_current_device(outcomes, _):
        outcomes[:] = [(current_devices[-1], None)] * 2

    assert inspect_model(build_tiny_model(), DistributedContext()).distributed.device == torch.device("cpu")
    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(dist, "all_gather_object", gather_current_device)
    device = torch.device("cuda:1")
    assert DistributedContext(1, 2, (0, 1), 1).with_device(device).gather(lambda: 0) == [device] * 2
