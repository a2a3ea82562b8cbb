import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

needs_sharded_loading = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.19"),
    reason="the Trainer wraps a model that was sharded on loading in DDP, which fails",
)


def launch_job(job, directory, processes=2):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={processes}", "-m", "tests.system.distributed_jobs", job, str(directory)]
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    if not job.endswith("gpu"):
        environment["CUDA_VISIBLE_DEVICES"] = ""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
    return subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, **options)


@pytest.mark.parametrize(
    ("job", "processes"),
    [
        ("huggingface_ddp", 2),
        pytest.param("huggingface_fsdp2", 2, marks=needs_sharded_loading),
        ("lightning_ddp", 2),
        ("lightning_fsdp2", 2),
        ("lightning_tensor_parallel", 2),
        ("loop_fsdp1", 2),
        ("lightning_module_in_fsdp1", 2),
        ("sharded_bf16", 2),
        ("shared_work", 2),
        pytest.param("ddp_on_one_gpu", 2, marks=pytest.mark.gpu),
        pytest.param("lightning_tensor_parallel", 4, marks=pytest.mark.slow),
        pytest.param("huggingface_zero3", 2, marks=pytest.mark.deepspeed),
    ],
)
def test_job_passes_on_every_rank(job, processes, tmp_path):
    done = launch_job(job, tmp_path, processes)
    assert done.stdout.count(" passed") == processes, done.stdout[-9000:]


def test_rank_that_cannot_recover_ends_the_job_with_the_cause(tmp_path):
    done = launch_job("lost_rank", tmp_path)
    assert done.returncode != 0
    assert "sharded forward pass on rank 1, where training cannot go on: ZeroDivisionError" in done.stdout
