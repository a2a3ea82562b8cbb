"""Global flags cannot all be reset, so each sequence of settings runs in a forked copy of one new process."""

import json

import pytest

from tests.kernels.backends import run_python

SETTINGS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.fp32_precision = backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.conv.fp32_precision = 'tf32'; backends.mkldnn.rnn.fp32_precision = 'bf16'",
    "backends.mkldnn.set_flags(True, False, _fp32_precision='bf16')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high'); backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.cuda.matmul.allow_fp16_accumulation = True",
]
PROGRAM = """
import json, multiprocessing, sys, torch
from torch import backends
from geomkernels import force_float32_matmul

LEAVES = "cuda.matmul cudnn.conv cudnn.rnn mkldnn.matmul mkldnn.conv mkldnn.rnn".split()
FLAGS = [f"backends.{name}.fp32_precision" for name in LEAVES] + [
    "torch.get_float32_matmul_precision()", "backends.cuda.matmul.allow_fp16_accumulation",
    "backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32", "backends.fp32_precision",
]

def read_flag(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "inconsistent"

def trace_flags(setting, enters_context):
    exec(setting)
    inside = None
    if enters_context:
        with force_float32_matmul(torch.device("cpu")), force_float32_matmul(torch.device("cpu")):
            inside = list(map(read_flag, FLAGS[:9]))
    trace = [list(map(read_flag, FLAGS))]
    for module in (backends, backends.cudnn):  # only flags that still inherit follow these
        for precision in ("ieee", "tf32", "none"):
            module.fp32_precision = precision
            trace.append(list(map(read_flag, FLAGS)))
    return inside, trace

with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps({s: [pool.apply(trace_flags, (s, x)) for x in (False, True)] for s in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def traces():
    return json.loads(run_python("-c", PROGRAM, *SETTINGS))


@pytest.mark.parametrize("setting", SETTINGS)
def test_force_float32_matmul_restores_every_flag_and_its_inheritance(setting, traces):
    (_, expected), (inside, actual) = traces[setting]
    assert inside == ["ieee"] * 6 + ["highest", False, False]
    assert actual == expected
