import os
from importlib import import_module

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
os.environ["TOKENIZERS_PARALLELISM"] = "false"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def use_kernels_at_every_size(request, monkeypatch):
    """In GPU tests, "auto" means Triton. Otherwise their small problems would all use the PyTorch implementations."""
    if request.node.get_closest_marker("gpu"):

        def should_use_triton(backend, device, *_):
            return backend == "triton" or (backend == "auto" and device.type == "cuda")

        for module in ("geomkernels.head_logsumexp", "geomkernels.pair_scan"):
            monkeypatch.setattr(import_module(module), "should_use_triton", should_use_triton)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
