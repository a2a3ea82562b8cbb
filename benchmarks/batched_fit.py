"""Times a probe's geometry at the standard protocol, 8 documents of 2,048 states, on the CPU or on a GPU.

python -m benchmarks.batched_fit [compilation fit kernels rank] [--rehearse]

On a CPU it uses one thread and counts CPU time. For `compilation`, set TRITON_CACHE_DIR to an empty directory.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from threading import Thread

import numpy as np
import torch

from benchmarks import common
from benchmarks.common import CPU_FILE, measure_seconds, record, run_selected, with_peak
from geomcallback import correlation_dimension
from geomcallback.geometry.dimension import fit_documents
from geomcallback.geometry.rank import compute_effective_ranks
from geomkernels import head_logsumexp, scan_pairs, wait_for_compilation

DOCUMENT_COUNT = 8
MODEL_SIZES = {"160M": (768, 50_304), "1B": (2048, 128_256)}  # hidden size and vocabulary size
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RESULT_FILE = f"batched-fit-{'gpu' if DEVICE == 'cuda' else CPU_FILE}"
REPEAT_COUNT = 10 if DEVICE == "cuda" else 2
CLOCK = time.perf_counter if DEVICE == "cuda" else time.process_time


def scale_size(size):
    return size // 16 if options.rehearse else size


def generate_states(width, document_count=DOCUMENT_COUNT, length=2048):
    """Return states of dimension 7, centred and with entries from -1 to 1."""
    torch.manual_seed(0)
    states = torch.randn(document_count, scale_size(length), 7, device=DEVICE) @ torch.randn(7, width, device=DEVICE)
    return states / states.abs().max()


def build_fit(states):
    return partial(fit_documents, list(states), [np.arange(states.shape[1])] * len(states))


def build_head(hidden_size, vocab_size):
    hidden = generate_states(hidden_size).flatten(0, 1)
    weight = 0.02 * torch.randn(scale_size(vocab_size), hidden_size, device=DEVICE)
    return partial(head_logsumexp, hidden, weight, weight.new_zeros(len(weight)), weight.mean(0))


def measure_milliseconds(function):
    function()
    wait_for_compilation()
    return 1000 * measure_seconds(function, REPEAT_COUNT, CLOCK)[0]


def benchmark_compilation():
    """Measure how long background compilation takes, and how much it delays a launch-bound loop meanwhile."""
    hidden_size, vocab_size = MODEL_SIZES["160M"]
    fit, head = build_fit(generate_states(hidden_size + 1)), build_head(hidden_size, vocab_size)
    counter = torch.zeros(8, device=DEVICE)

    def run_probe():
        return head(), fit()

    def run_step():
        for _ in range(1000):
            counter.add_(1)

    step_seconds = np.median([measure_seconds(run_step)[0] for _ in range(30)])
    start_time = time.perf_counter()
    first_seconds = measure_seconds(run_probe)[0]
    waiter, steps = Thread(target=wait_for_compilation), []
    waiter.start()
    while waiter.is_alive():
        steps.append(measure_seconds(run_step)[0])
    record(
        RESULT_FILE, "compilation, 160M", background_seconds=time.perf_counter() - start_time,
        loop_delay_seconds=sum(steps) - len(steps) * float(step_seconds), first_call_seconds=first_seconds,
        first_triton_call_seconds=measure_seconds(run_probe)[0], later_call_seconds=measure_seconds(run_probe)[0],
    )  # fmt: skip


def benchmark_fit():
    for width in (65, 769, 2049):
        states = generate_states(width)
        fit, milliseconds = build_fit(states), measure_milliseconds(build_fit(states))
        separate = measure_milliseconds(lambda: [correlation_dimension(document) for document in states])  # noqa: B023
        peak = with_peak(fit, DEVICE)[2]
        record(
            RESULT_FILE, f"fit, width {width}", milliseconds=milliseconds, separate_milliseconds=separate, peak_mib=peak
        )


def benchmark_kernels():
    backends = ("triton", "torch") if DEVICE == "cuda" else ("torch",)
    for width, document_count, length in ((769, 8, 2048), (2049, 8, 2048), (4096, 1, 20_000)):
        states = generate_states(width, document_count, length)
        integrals = [fit.integral for fit in build_fit(states)()]
        bounds = states.new_tensor([[1.8 * integral.fit_to**2, integral.radii[-1] ** 2] for integral in integrals])
        scan = partial(scan_pairs, states, [states.shape[1]] * document_count, *bounds.T, 32 * length)
        values = {f"{backend}_milliseconds": measure_milliseconds(partial(scan, backend)) for backend in backends}
        record(RESULT_FILE, f"pair scan, {document_count} x {length:,} x {width:,}", **values)
    for name, (hidden_size, vocab_size) in MODEL_SIZES.items():
        head = build_head(scale_size(hidden_size), vocab_size)
        values = {f"{backend}_milliseconds": measure_milliseconds(partial(head, backend)) for backend in backends}
        record(RESULT_FILE, f"head, {name}", **values)


def benchmark_rank():
    for name, (hidden_size, _) in MODEL_SIZES.items():
        hidden = torch.randn(DOCUMENT_COUNT, scale_size(2048), scale_size(hidden_size), device=DEVICE)
        milliseconds = measure_milliseconds(partial(compute_effective_ranks, list(hidden)))
        eigensolver_seconds = measure_seconds(partial(torch.linalg.eigvalsh, (hidden.mT @ hidden).double()), 2, CLOCK)[
            0
        ]
        values = {"milliseconds": milliseconds, "eigensolver_milliseconds": 1000 * eigensolver_seconds}
        record(RESULT_FILE, f"effective ranks, {name}", **values)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--rehearse", action="store_true", help="run small sizes, and store nothing")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.rehearse:
            common.RESULTS_DIRECTORY = Path(temporary_directory)
        run_selected([benchmark_compilation, benchmark_fit, benchmark_kernels, benchmark_rank], options.parts)
