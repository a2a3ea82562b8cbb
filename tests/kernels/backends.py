"""Parameters for the tests that run on each backend and device."""

import os
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off with a GPU")
# "triton-sm80" has the block sizes and pointer loads of devices before Hopper, on whichever device is present.
BACKENDS = [
    ("torch", "cpu"),
    pytest.param("torch", "cuda", marks=pytest.mark.gpu),
    *(pytest.param(name, "cpu", marks=[needs_triton, needs_interpreter]) for name in ("triton", "triton-sm80")),
    *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("triton", "triton-sm80")),
]
# "torch-sort" is the implementation for other devices, run on the CPU.
PAIR_SCAN_BACKENDS = [*BACKENDS, ("torch-sort", "cpu")]


def force_backend(monkeypatch, name):
    """Make both operations use the implementation `name`."""
    backend, pair_scan, head = (import_module(f"geomkernels.{x}") for x in ("backend", "pair_scan", "head_logsumexp"))
    for module in (pair_scan, head):
        monkeypatch.setattr(module, "should_use_triton", lambda *_: name.startswith("triton"))
    if name.startswith("triton") and not torch.cuda.is_available():  # the interpreter takes 3 ms for each program
        monkeypatch.setattr("geomkernels.tiles_triton._QUANTIZE_BLOCKS", {"BLOCK_M": 256, "BLOCK_N": 64})
    if name == "triton-sm80":
        monkeypatch.setattr(backend, "_INTERPRETER_CAPABILITY", 80)
        monkeypatch.setattr(backend, "_get_capability", lambda device: 80)
    if name == "torch-sort":
        monkeypatch.setattr(pair_scan, "scan_by_binning", pair_scan.scan_by_sorting)
        monkeypatch.setattr("geomkernels.pair_scan_torch._DEVICE_TILE_ELEMENTS", 2**17)


def run_python(*arguments, **variables):
    """Run Python in a new process without Triton's interpreter, and return its standard output."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout
