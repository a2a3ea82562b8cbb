"""Selection of the implementation, and compilation off the calling thread."""

import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from geomkernels import backend, wait_for_compilation
from tests.kernels.backends import needs_triton, run_python

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def select_triton(monkeypatch):
    """Return a function that asks "auto" about a mock kernel module, on a mock device."""
    monkeypatch.setattr(backend, "_get_capability", lambda device: 90)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    def select(launch_example, is_large=True):
        monkeypatch.setitem(sys.modules, "mock_kernel", SimpleNamespace(launch_example=launch_example))
        return backend.should_use_triton("auto", DEVICE, is_large, "mock_kernel", 64)

    yield select
    backend._start_compilation.cache_clear()


@needs_triton
def test_auto_backend_uses_pytorch_until_compilation_ends(select_triton):
    may_finish, calls = threading.Event(), []

    def launch_example(*signature):
        calls.append(signature)
        may_finish.wait(60)

    assert not select_triton(launch_example, is_large=False) and not calls
    assert not select_triton(launch_example) and not select_triton(launch_example)
    may_finish.set()
    wait_for_compilation()
    assert select_triton(launch_example) and calls == [(90, 64)]


@needs_triton
def test_auto_backend_uses_pytorch_and_warns_once_if_compilation_fails(select_triton, caplog):
    def launch_example(*_):
        raise RuntimeError("no C compiler")

    select_triton(launch_example)
    wait_for_compilation()
    assert not select_triton(launch_example)
    assert caplog.text.count("no C compiler") == 1


@needs_triton
def test_triton_has_the_launcher_interface_that_compat_uses():
    import inspect

    from triton.compiler import CompiledKernel

    assert "driver.active.launcher_cls(self.src, self.metadata)" in inspect.getsource(CompiledKernel)


@pytest.mark.gpu
def test_standard_protocol_launches_only_kernels_compiled_in_background():
    program = """
import threading, numpy as np, torch, triton
from geomcallback.geometry.dimension import fit_documents
from geomkernels import head_logsumexp, wait_for_compilation

threads, launches = [], set()
triton.knobs.runtime.jit_post_compile_hook = lambda **_: threads.append(threading.current_thread().name)
triton.knobs.runtime.launch_enter_hook.add(lambda metadata: launches.add(metadata.get()["name"]))
torch.manual_seed(0)
states = torch.randn(8, 2048, 7, device="cuda") @ torch.randn(7, 769, device="cuda")
hidden, weight = torch.randn(16384, 768, device="cuda"), 0.02 * torch.randn(50304, 768, device="cuda")

def run():
    fits = fit_documents(list(states), [np.arange(2048)] * 8)
    return [fit.dimension for fit in fits], head_logsumexp(hidden, weight, weight[:, 0], weight.mean(0))

before = run()
assert not launches
wait_for_compilation()
after = run()
assert launches == {"quantize_rows_kernel", "pair_scan_kernel", "head_logsumexp_kernel"}, launches
assert threads and "MainThread" not in threads, threads
np.testing.assert_allclose(before[0], after[0], rtol=1e-9)
torch.testing.assert_close(before[1], after[1], rtol=0, atol=1e-3)
"""
    run_python("-c", program)
