"""Shared by the benchmarks: timing, peak memory, texts and the result files."""

import json
import platform
import time
from importlib.metadata import version
from pathlib import Path

import torch

from tests.models import SPEECHES, load_speech

RESULTS_DIRECTORY = Path(__file__).parent / "results"
CPU_FILE = f"cpu-{torch.backends.cpu.get_cpu_capability().lower()}"  # the ratios depend on the instruction set


def measure_seconds(function, repeat_count=1, clock=time.perf_counter):
    """Return the minimum time of `repeat_count` calls in seconds, and the last result."""
    min_seconds = float("inf")
    for _ in range(repeat_count):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start_time = clock()
        result = function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        min_seconds = min(min_seconds, clock() - start_time)
    return min_seconds, result


def with_peak(function, device="cpu"):
    """Return the seconds, the result, and the peak increase of memory in MiB. On a CPU this needs Linux."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return *measure_seconds(function), (torch.cuda.max_memory_allocated() - before) / 2**20
    import ctypes

    def read_status_mib(name):
        return int(Path("/proc/self/status").read_text().split(name + ":")[1].split()[0]) / 1024

    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_status_mib("VmRSS")
    return *measure_seconds(function), read_status_mib("VmHWM") - before


def get_hardware_info():
    info = Path("/proc/cpuinfo")
    processor = info.read_text().split("model name")[1].split("\n")[0].strip(": \t") if info.exists() else None
    return {
        "processor": processor or platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        **{package: version(package) for package in ("torch", "transformers")},
    }


def load_results(file_stem):
    path = RESULTS_DIRECTORY / f"{file_stem}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else {}


def record(file_stem, row, **values):
    """Print one row, and replace its previous value in the result file_stem."""
    values = {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in values.items()}
    print(f"{row}:", ", ".join(f"{name} {value}" for name, value in values.items()), flush=True)
    path, rows = RESULTS_DIRECTORY / f"{file_stem}.json", load_results(file_stem)
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"hardware": get_hardware_info(), "rows": rows | {row: values}}, indent=1) + "\n")


def run_selected(benchmarks, names):
    """Run the `benchmark_NAME` functions whose NAME is in `names`, or all of them if it is empty."""
    functions = {function.__name__.removeprefix("benchmark_"): function for function in benchmarks}
    if unknown := set(names) - functions.keys():
        raise SystemExit(f"benchmark names must be among {list(functions)}, but got {sorted(unknown)}")
    for name, function in functions.items():
        if not names or name in names:
            function()


def load_long_speeches(count=4):
    extra_names = [
        "1830-Jackson-1",
        "1847-Polk-1",
        "1896-Cleveland-1",
        "1912-Taft-1",
        "1955-Eisenhower-1",
        "2010-Obama-1",
    ]
    return [load_speech(name) for name in (*SPEECHES, *extra_names)[:count]]
